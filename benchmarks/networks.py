"""`Binding.run` on the numpy and native backends against their peers, on networks of the usual sizes."""

from collections.abc import Iterable, Iterator

import numpy as np
import onnx

import policyrunner as pr
from benchmarks import models
from benchmarks.timing import Row, Skip, seconds_per_call, speedup
from policyrunner.policies.backends.registry import installed
from policyrunner.policies.support.tables import format_seconds

# By batch size: the targets for the small, the medium and the large network; or for grid, nature and impala.
NUMPY = {1: (2, 1.7, 1.3), 256: (0.45, 0.85, 0.85)}
NATIVE = {1: (18, 5, 2.5), 16: (3, 1.35, 1.25), 256: (1.35, 1.1, 1.1), 4096: (1.25, 1.15, 1.15)}
NATIVE_ON_IMAGES = {1: (2, 1.3, 1.25), 32: (1.15, 1.15, 1.15)}


def race(name: str, model: onnx.ModelProto, backend: str, batch: int, target: float | None) -> Row:
    """`native` must beat the fastest of all peers, and `numpy` is held to the usual call."""
    policy, session = pr.load(model, backend), models.session_of(model)
    feeds = models.feeds_for(policy, batch)
    for ours, theirs in zip(policy.run(feeds).values(), session.run(None, feeds), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4, err_msg="a wrong answer has no speed")
    peers = {"`InferenceSession.run`": models.session_run(session, feeds)}
    if backend == "native":
        peers |= {"IOBinding": models.io_binding(session, feeds), "OpenVINO": models.openvino(model, feeds)}
    mine, *times = seconds_per_call(models.bound(policy, batch), *peers.values(), budget=len(peers))
    best, against = min(zip(times, peers, strict=True))
    label = f"{policy.backend} `Binding.run`, {name}, batch {batch:,}"
    detail = f"{format_seconds(mine)} against {', '.join(map(format_seconds, times))}"
    return Row(
        label, against + ", the fastest of three" * (len(peers) > 1), best / mine, target, detail=detail
    )


def _table(backend: str, names: Iterable[str], targets: dict[int, tuple[float, ...]]) -> Iterator[Row]:
    for batch, by_name in targets.items():
        for name, target in zip(names, by_name, strict=True):
            yield race(name, models.network(name), backend, batch, target)


def rows() -> Iterator[Row]:
    yield from _table("numpy", models.DENSE, NUMPY)
    yield race("LSTM", models.lstm(), "numpy", 1, 1)
    for batch in (1, 32):
        yield race("nature", models.network("nature"), "numpy", batch, 1 / 3)
    if "native" not in installed():
        raise Skip("the native backend is not installed")
    yield from _table("native", models.DENSE, NATIVE)
    yield from _table("native", models.CONVOLUTIONAL, NATIVE_ON_IMAGES)
    yield race("LSTM", models.lstm(), "native", 1, None)
    for batch in (256, 4096):
        one, two = (models.bound(pr.load(models.dense("large"), "native", threads=n), batch) for n in (1, 2))
        yield speedup(f"native `Binding.run`, large, batch {batch:,}, `threads=2`", two, "one thread", one)
