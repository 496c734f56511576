"""The onnxruntime backend."""

from policyrunner.policies.backends.ort.backend import OrtBackend

__all__ = ["OrtBackend"]
