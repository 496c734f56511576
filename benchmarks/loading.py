"""How long a model takes to load and compile, and how that grows with its size."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import policyrunner as pr
from benchmarks import models
from benchmarks.timing import Row
from policyrunner.policies.backends.native import jit
from policyrunner.policies.backends.registry import installed
from policyrunner.policies.support.tables import format_seconds


class Start(NamedTuple):
    """Seconds from a file to a binding. `load` imports, checks and plans; the first `bind` compiles."""

    load: float
    compile: float


def cold_start(model: Path | bytes, backend: str, tries: int = 3) -> Start:
    """The best time of each stage, with no machine code left over from an earlier load."""

    def once() -> Start:
        jit.load.cache_clear()
        start = time.perf_counter()
        policy = pr.load(model, backend)
        loaded = time.perf_counter()
        policy.bind(1)
        return Start(loaded - start, time.perf_counter() - loaded)

    return Start(*map(min, zip(*(once() for _ in range(tries)), strict=True)))


def rows() -> Iterator[Row]:
    if "native" in installed():
        networks = {name: models.network(name) for name in (*models.DENSE, *models.CONVOLUTIONAL)}
        for name, network in (networks | {"LSTM": models.lstm()}).items():
            start = cold_start(network.SerializeToString(), "native")
            detail = f"{format_seconds(start.compile)} of it compiling, with no cached code"
            most = 1 if name in models.CONVOLUTIONAL else 0.5
            yield Row(f"native load and compile, {name}", "", sum(start), most, True, "s", detail)
    for backend in ("numpy", "auto"):
        short = sum(cold_start(models.chain(1000).SerializeToString(), backend))
        long = sum(cold_start(models.chain(10_000).SerializeToString(), backend, tries=1))  # it evens out
        detail = f"{format_seconds(long)} against {format_seconds(short)}"
        name = f"{backend} load and compile time per node, chain of 10,000"
        yield Row(name, "a chain of 1,000", long / short / 10, 1.5, at_most=True, detail=detail)
