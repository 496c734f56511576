"""Why is a policy worse than in training? Answered by trying the usual explanations."""

from policyrunner.evaluation.diagnose.diagnosis import Diagnosis
from policyrunner.evaluation.diagnose.experiment import diagnose

__all__ = ["Diagnosis", "diagnose"]
