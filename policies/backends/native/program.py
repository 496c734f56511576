"""Compiled code as a Python callable, on one thread or several."""

import contextlib
import ctypes
import functools
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

import numpy as np

from policyrunner.policies.backends import Part, Program, Scratch
from policyrunner.policies.backends.native import jit
from policyrunner.policies.backends.native.entry import ENTRY, Module
from policyrunner.policies.compiler.render.llvm import Target
from policyrunner.policies.errors import RunError
from policyrunner.tensors import Array, TensorSpec
from policyrunner.tensors.errors import ShapeError

WORK_PER_THREAD = 2**22  # multiplications; waking a thread for fewer costs more than it saves


class _MethodDef(ctypes.Structure):
    """Python's PyMethodDef, which is part of its stable ABI."""

    NO_ARGUMENTS = 4
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class NativeProgram(Program):
    """A part as machine code. `bind` makes a builtin function of it, which is cheaper to call than ctypes."""

    def __init__(self, part: Part, module: Module, target: Target, threads: int) -> None:
        super().__init__(part)
        self.module, self.threads = module, threads
        self._library = jit.load(module.source, target, module.imports)
        name = part.name.encode()
        definition = _MethodDef(name, self._library.address(ENTRY), _MethodDef.NO_ARGUMENTS)
        # A builtin reads its definition even as it dies. The garbage collector may empty a ctypes object or
        # this one before that, but never a tuple, an array or bytes.
        self._definition = (np.frombuffer(bytes(definition), np.uint8), name)
        self._address = self._definition[0].ctypes.data
        self._outcomes = (None, *(functools.partial(_complain, text) for text in module.complaints))
        self._specs = (*self.inputs, *self.outputs)
        self._shapes = functools.lru_cache(maxsize=64)(functools.partial(_shapes_at, self._specs))
        self._batched = [(i, s.batch_axis) for i, s in enumerate(self._specs) if s.batch_axis is not None]

    def bind(
        self, inputs: Sequence[Array], outputs: Sequence[Array], scratch: Scratch
    ) -> Callable[[], object]:
        arrays = [*inputs, *outputs]
        batch = rows = self._check(arrays)
        if batch == 0 and any(spec.batch_axis is None for spec in self.outputs):
            rows = 1  # those outputs are computed along with a row, so make one up
            for index, _ in self._batched:
                arrays[index] = np.zeros(self._specs[index].at(1), self._specs[index].dtype)
        module = self.module
        capacity = min(rows, module.block_rows)
        room = module.scratch_for_single + capacity * module.scratch_per_row
        threads = min(self.threads, rows * module.work_per_row // WORK_PER_THREAD)
        if threads <= 1:
            return self._builtin((0, rows, batch, capacity, 0), scratch(room), arrays)
        share, memory = math.ceil(rows / threads), scratch(room * threads)
        calls = [
            self._builtin((start, min(start + share, rows), batch, capacity, 0), memory[i * room :], arrays)
            for i, start in enumerate(range(0, rows, share))
        ]
        return functools.partial(_run_together, calls, self.threads - 1)

    def _builtin(
        self, frame: tuple[int, ...], scratch: Array, arrays: Sequence[Array]
    ) -> Callable[[], object]:
        """The function holds the tuple that it is bound to, and so its arrays and its own code."""
        slots = (self._outcomes, np.array(frame, np.int64), self.module.pool, scratch, *arrays)
        bound = (*slots, self._library, self._definition)
        function: Callable[[], object] = _new_builtin(self._address, bound, None)
        return function

    def _check(self, arrays: Sequence[Array]) -> int:
        """The batch size. Machine code trusts its addresses, so this is the last chance to refuse one."""
        batch = next((arrays[i].shape[axis] for i, axis in self._batched if arrays[i].ndim > axis), 1)
        for array, spec, shape in zip(arrays, self._specs, self._shapes(batch), strict=True):
            fits = isinstance(array, np.ndarray) and array.shape == shape and array.dtype == spec.dtype
            if not fits or not array.flags.c_contiguous:
                raise ShapeError(
                    f"{self.name}, tensor {spec.name!r}: expected a C-contiguous {spec.dtype} array of shape "
                    f"{shape}, got {array.dtype} {array.shape}; convert it with np.ascontiguousarray"
                )
        return batch


def _shapes_at(specs: Sequence[TensorSpec], batch: int) -> list[tuple[int, ...]]:
    return [spec.at(batch) for spec in specs]


def _complain(message: str) -> NoReturn:
    raise RunError(message)


@functools.cache
def _helpers(count: int, process: int) -> ThreadPoolExecutor:
    """Threads that all programs share. They do not survive a fork, so each process has its own."""
    return ThreadPoolExecutor(count, thread_name_prefix="policyrunner-native")


def _run_together(calls: Sequence[Callable[[], object]], helpers: int) -> None:
    """Whoever is free takes the next call, so nobody waits for a helper that has not started."""
    pending = iter(calls)

    def work() -> None:
        for call in pending:
            call()

    others = []
    try:
        with contextlib.suppress(RuntimeError):  # there are no helpers once the main thread has ended
            for _ in calls[1:]:
                others.append(_helpers(helpers, os.getpid()).submit(work))
        work()
    finally:
        outcomes = [other.exception() for other in others if not other.cancel()]
    for error in filter(None, outcomes):
        raise error
