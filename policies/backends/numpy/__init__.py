"""The numpy executor: plans a graph once into straight-line Python over reused buffers."""

from policyrunner.policies.backends.numpy.tracing import trace

__all__ = ["trace"]
