"""How long a model takes to load and compile, and how that grows with its size."""

import functools
import timeit
from collections.abc import Iterator

import onnx

import policyrunner as pr
from benchmarks import models
from benchmarks.timing import Row, seconds_per_call
from policyrunner.policies.backends.registry import installed
from policyrunner.policies.tables import format_seconds


def ready(model: bytes, backend: str) -> None:
    """From the file's bytes to the first answer."""
    pr.load(model, backend).bind(1).run()


def seconds_to_ready(backend: str, *networks: onnx.ModelProto) -> list[float]:
    calls = [functools.partial(ready, network.SerializeToString(), backend) for network in networks]
    return seconds_per_call(*calls, budget=0)


def rows() -> Iterator[Row]:
    if "native" in installed():
        networks = {size: models.dense(size) for size in models.DENSE} | {"LSTM": models.lstm()}
        for name, seconds in zip(networks, seconds_to_ready("native", *networks.values()), strict=True):
            yield Row(f"native load and compile, {name}", "", seconds, 0.5, at_most=True, unit="s")
    for backend in ("numpy", "auto"):
        (short,) = seconds_to_ready(backend, models.chain(1000))
        once = functools.partial(ready, models.chain(10_000).SerializeToString(), backend)
        long = timeit.Timer(once).timeit(1)  # long enough to even out by itself
        detail = f"{format_seconds(long)} against {format_seconds(short)}"
        name = f"{backend} load time per node, chain of 10,000"
        yield Row(name, "a chain of 1,000", long / short / 10, 1.5, at_most=True, detail=detail)
