"""The backend: which nodes it takes, and how a part becomes a program."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from policyrunner.policies.backends import ConverterBackend, Emitter, Part, Program, Support
from policyrunner.policies.backends.native import jit
from policyrunner.policies.backends.native.codegen.module import write_module
from policyrunner.policies.backends.native.program import NativeProgram
from policyrunner.policies.backends.native.rows import LARGEST_ROW, Dense, Input, Tensor, literal, row_shape
from policyrunner.policies.backends.native.schedule import reachable
from policyrunner.policies.backends.native.target import Target
from policyrunner.policies.errors import UnsupportedError
from policyrunner.policies.graphs import ORDINARY_TYPES, dims, dtype_of, operator_name
from policyrunner.tensors import Array
from policyrunner.tensors.spec import BATCH, format_shape

OLDEST_OPSET = 13
TYPES = ORDINARY_TYPES - {ir.DataType.FLOAT16}
LEAST_WORK_FOR_AVX512 = 2048  # multiplications in the dense layers of one row


class NativeBackend(ConverterBackend):
    """Compiles dense and recurrent networks, with all the arithmetic around them, for this CPU.

    A row's result is the same to the bit at every batch size. `threads` splits large batches.
    """

    name = "native"

    def __init__(self, *, threads: int = 1) -> None:
        super().__init__(threads=threads)
        jit.host()  # without llvmlite, fail here and say how to get it

    def supports(self, node: ir.Node) -> Support:
        """Whether the node has a converter, and works on rows of a fixed size."""
        if operator_name(node) in self.operators() and (reason := _obstacle(node)):
            return Support(reason)
        return super().supports(node)

    def emitter(self, part: Part) -> "RowEmitter":
        """Begin a program for one row."""
        return RowEmitter(part, self)

    def target_for(self, outputs: Sequence[Tensor]) -> Target:
        """The host, but without AVX-512 for a tiny network.

        It gains little from the wide vectors, and after them some CPUs lower their clock for a millisecond,
        which slows the simulation between two decisions.
        """
        operations = reachable([output.operation for output in outputs])
        work = sum(operation.multiplications for operation in operations if isinstance(operation, Dense))
        return jit.host() if work >= LEAST_WORK_FOR_AVX512 else jit.host().without_avx512()


class RowEmitter(Emitter[Tensor]):
    """Handles are tensors of one row, which refer to the operations that compute them."""

    def __init__(self, part: Part, backend: NativeBackend) -> None:
        self.part, self.backend = part, backend

    def input(self, index: int, value: ir.Value) -> Tensor:
        shape = row_shape(value)
        return Tensor(Input(dtype_of(value), math.prod(shape), (), index), shape)

    def constant(self, array: Array) -> Tensor:
        return literal(array)

    def finish(self, outputs: Sequence[Tensor]) -> Program:
        for spec, result in zip(self.part.outputs, outputs, strict=True):
            if (result.dtype, result.shape) != (spec.dtype, spec.at(1)):
                raise UnsupportedError(f"a row of {spec} comes out as {result.dtype} {result.shape}")
        target = self.backend.target_for(outputs)
        module = write_module(self.part.inputs, self.part.outputs, outputs, target)
        return NativeProgram(self.part, module, target, self.backend.threads)


def batch_axis(value: ir.Value | None) -> int | None:
    shape = (dims(value) if value is not None else None) or ()
    return shape.index(BATCH) if BATCH in shape else None


def _obstacle(node: ir.Node) -> str | None:
    """What keeps a node from being part of a program for one row, whatever its operator."""
    if (node.version or OLDEST_OPSET) < OLDEST_OPSET:
        return f"opset {node.version} is older than {OLDEST_OPSET}"
    outputs = [value for value in node.outputs if value.uses() or value.is_graph_output()]
    for value in (*node.inputs, *outputs):
        if value is not None and (reason := _unfit(value)):
            return f"tensor {value.name!r} {reason}"
    batched = any(batch_axis(value) is not None for value in node.inputs)
    if batched and node.op_type != "Shape" and any(batch_axis(value) is None for value in outputs):
        return "it combines the rows of a batch"
    return None


def _unfit(value: ir.Value) -> str | None:
    if value.const_value is not None:
        return None if value.const_value.dtype in TYPES else f"has the type {value.const_value.dtype}"
    if not isinstance(value.type, ir.TensorType) or value.dtype not in TYPES:
        return f"has the type {value.type or 'unknown'}"
    shape = dims(value)
    if shape is None or [dim for dim in shape if not isinstance(dim, int)] not in ([], [BATCH]):
        return f"has the shape {format_shape(shape)}, with open sizes besides the batch"
    if not 0 < math.prod(row_shape(value)) <= LARGEST_ROW:
        return f"has the shape {format_shape(shape)}; a row must have 1 to {LARGEST_ROW:,} elements"
    return None
