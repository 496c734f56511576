"""Run trained reinforcement-learning policies from checkpoints and ONNX files.

Names load on first use, so that importing the package costs nothing.
"""

import importlib
import os
from typing import TYPE_CHECKING

__version__ = "0.3.0"

# onnxruntime reads this once, when it is imported, and otherwise reports usage over the network.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_HOMES = {
    "evaluate": "evaluation.evaluate",
    "Result": "evaluation.result",
    "compare": "evaluation.compare",
    "robustness": "evaluation.robustness",
    "tournament": "evaluation.tournament",
    "diagnose": "evaluation.diagnose",
    "verify": "evaluation.verify",
    "sweep": "evaluation.sweeps.sweep",
    "rollout": "envs.rollout",
    "make_robot": "envs.training.robots",
    "Agent": "agents.agent",
    "Contract": "agents.contract",
    "check": "envs.training.fitting",
    "pack": "envs.training.fitting",
    "load": "policies.policy",
    "Policy": "policies.policy",
    "Binding": "policies.binding",
    "Limits": "policies.limits",
    "inspect": "policies.inspection",
    "TensorSpec": "tensors",
    "TensorProxy": "tensors",
    "PolicyRunnerError": "tensors.errors",
    "PolicyRunnerWarning": "tensors.errors",
}

if TYPE_CHECKING:
    from policyrunner.agents.agent import Agent as Agent
    from policyrunner.agents.checks import check as check
    from policyrunner.agents.contract import Contract as Contract
    from policyrunner.agents.export.packing import pack as pack
    from policyrunner.envs.rollout import rollout as rollout
    from policyrunner.envs.training.robots import make_robot as make_robot
    from policyrunner.evaluation.compare import compare as compare
    from policyrunner.evaluation.diagnose import diagnose as diagnose
    from policyrunner.evaluation.evaluate import evaluate as evaluate
    from policyrunner.evaluation.result import Result as Result
    from policyrunner.evaluation.robustness import robustness as robustness
    from policyrunner.evaluation.sweeps.sweep import sweep as sweep
    from policyrunner.evaluation.tournament import tournament as tournament
    from policyrunner.evaluation.verify import verify as verify
    from policyrunner.policies.binding import Binding as Binding
    from policyrunner.policies.inspection import inspect as inspect
    from policyrunner.policies.limits import Limits as Limits
    from policyrunner.policies.policy import Policy as Policy
    from policyrunner.policies.policy import load as load
    from policyrunner.tensors import TensorProxy as TensorProxy
    from policyrunner.tensors import TensorSpec as TensorSpec
    from policyrunner.tensors.errors import PolicyRunnerError as PolicyRunnerError
    from policyrunner.tensors.errors import PolicyRunnerWarning as PolicyRunnerWarning
else:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
