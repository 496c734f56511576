"""The `native` backend: `rows.py` converts, `entry.py` writes IR, `jit.py` compiles, `program.py` binds."""

from collections.abc import Sequence

from policyrunner.policies.backends import Part, Program
from policyrunner.policies.backends.native import jit
from policyrunner.policies.backends.native.entry import write_module
from policyrunner.policies.backends.native.program import NativeProgram
from policyrunner.policies.backends.native.rows import RowBackend
from policyrunner.policies.compiler.codegen.memory import Machine
from policyrunner.policies.compiler.codegen.plan import write_plan
from policyrunner.policies.compiler.operations import RowTensor
from policyrunner.policies.compiler.render.llvm import Target
from policyrunner.policies.compiler.schedule import multiplications

LEAST_WORK_FOR_AVX512 = 2048  # multiplications in the layers of one row


class NativeBackend(RowBackend):
    """Compiles dense, convolutional and recurrent networks, with all the arithmetic around them.

    A row's result is the same to the bit at every batch size, and on every CPU that has FMA. `threads` splits
    large batches.
    """

    name = "native"

    def __init__(self, *, threads: int = 1) -> None:
        super().__init__(threads=threads)
        jit.host()  # without llvmlite, fail here and say how to get it

    def program(self, part: Part, results: Sequence[RowTensor]) -> Program:
        """Machine code for this CPU."""
        target, arrays = self.target_for(results), [*part.inputs, *part.outputs]
        plan = write_plan(arrays, results, Machine(target.vector_bytes, target.registers))
        return NativeProgram(part, write_module(plan, len(arrays), target), target, self.threads)

    def target_for(self, outputs: Sequence[RowTensor]) -> Target:
        """The host, but without AVX-512 for a tiny network.

        It gains little from the wide vectors, and after them some CPUs lower their clock for a millisecond,
        which slows the simulation between two decisions.
        """
        work = multiplications([output.operation for output in outputs])
        return jit.host() if work >= LEAST_WORK_FOR_AVX512 else jit.host().without_avx512()
