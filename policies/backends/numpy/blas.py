"""The BLAS under numpy: what it is good at, and how to hold it to a number of threads during a run."""

import functools
import threading
from collections.abc import Callable
from typing import Any

# OpenBLAS keeps a product with fewer multiplications than this on the calling thread, so a small network
# needs no holding, which would cost as much as a layer of it.
THREADED_FROM = 2**18
DIRECT_UP_TO = 10**6  # multiplications, in a product that a direct kernel takes


@functools.cache
def _libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def has_direct_kernels() -> bool:
    """Whether small products skip the repacking of their operands, as in OpenBLAS with AVX-512."""
    cores = {getattr(library, "architecture", None) for library in _libraries()}
    return bool(cores) and cores <= {"SkylakeX", "Cooperlake", "SapphireRapids"}


class _Hold:
    """The setting is the whole process's: the first run to start sets it, and the last to end restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._runs = 0
        self._saved: list[tuple[Any, int]] = []

    def __call__(self, threads: int, run: Callable[[], object]) -> None:
        with self._lock:
            if not self._runs:
                for library in _libraries():
                    if (count := library.get_num_threads()) != threads:
                        self._saved.append((library, count))
                        library.set_num_threads(threads)
            self._runs += 1
        try:
            run()
        finally:
            with self._lock:
                self._runs -= 1
                while self._saved and not self._runs:
                    library, count = self._saved.pop()
                    library.set_num_threads(count)


run_on_threads = _Hold()
