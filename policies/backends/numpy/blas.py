"""Holds numpy's BLAS to a number of threads while a program runs, and puts the host's setting back after."""

import functools
import threading
from collections.abc import Callable
from typing import Any

# OpenBLAS keeps a product with fewer multiplications than this on the calling thread, so a small network
# needs no holding, which would cost as much as a layer of it.
THREADED_FROM = 2**18


@functools.cache
def _libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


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
