"""The numpy executor: plans a graph once into straight-line Python over reused buffers.

`planner` walks the nodes. The `emitters` write the hot operators in place, through a `writer` that keeps
track of the buffers; every other node calls its plain function from `policyrunner.policies.ops`.
"""

from policyrunner.policies.backends.numpy.backend import NumpyBackend, NumpyProgram
from policyrunner.policies.backends.numpy.tracing import tracer

__all__ = ["NumpyBackend", "NumpyProgram", "tracer"]
