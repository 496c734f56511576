"""The most float32 arithmetic that one core can do, against which the native backend is measured."""

import ctypes

import numpy as np

from benchmarks.timing import seconds_per_call
from policyrunner.policies.backends.native import jit
from policyrunner.policies.compiler.instructions import Code
from policyrunner.policies.compiler.render.llvm import render

ROUNDS = 100_000


def peak_gflops() -> float:
    """Time independent chains of multiply-adds on the widest vectors, which never leave the registers."""
    target, dtype = jit.host(), np.dtype(np.float32)
    length, chains = target.vector_bytes // dtype.itemsize, target.registers * 3 // 4
    code = Code()
    given, results = code.pointer("x", dtype), code.pointer("y", dtype)
    half, *starts = ((given + i * length).load(length) for i in range(chains + 1))
    with code.loop(0, ROUNDS, carried=starts) as loop:
        loop.carried = [half.fma(half, total) for total in loop.carried]
    for i, total in enumerate(loop.carried):
        (results + i * length).store(total)
    function = render(code, target)
    head = f"define void @spin({function.parameters}) {{"
    library = jit.Library("\n".join([*function.declarations.values(), head, *function.lines, "}"]), target)
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(library.address("spin"))
    x, y = np.full((2, (chains + 1) * length), 0.5, dtype)
    (seconds,) = seconds_per_call(lambda: spin(x.ctypes.data, y.ctypes.data))
    return 2 * ROUNDS * chains * length / seconds / 1e9


if __name__ == "__main__":
    print(f"{peak_gflops():.0f} GFLOP/s")
