"""`Binding.run` on the numpy and native backends against onnxruntime, on networks of the usual sizes."""

from collections.abc import Iterator

import numpy as np
import onnx

import policyrunner as pr
from benchmarks import models
from benchmarks.timing import Row, Skip, speedup
from policyrunner.policies.backends.registry import installed

# By batch size: the targets for the small, the medium and the large network.
NUMPY = {1: (2, 1.7, 1.3), 256: (0.45, 0.85, 0.85)}
NATIVE = {1: (15, 4.5, 2.5), 16: (4, 1.3, 1.1), 256: (1.2, 1.05, 1.05), 4096: (1.2, 1.05, 1.05)}


def race(name: str, model: onnx.ModelProto, backend: str, batch: int, target: float | None) -> Row:
    """At large batches, native must beat the faster of onnxruntime's two ways to run."""
    policy, session = pr.load(model, backend), models.session_of(model)
    feeds = models.feeds_for(policy, batch)
    for ours, theirs in zip(policy.run(feeds).values(), session.run(None, feeds), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4, err_msg="a wrong answer has no speed")
    against, peers = "`InferenceSession.run`", [models.session_run(session, feeds)]
    if backend == "native" and batch >= 256:
        against, peers = "the faster of `run` and IOBinding", [*peers, models.io_binding(session, feeds)]
    label = f"{policy.backend} `Binding.run`, {name}, batch {batch:,}"
    return speedup(label, models.bound(policy, batch), against, *peers, target=target)


def _dense(backend: str, targets: dict[int, tuple[float, ...]]) -> Iterator[Row]:
    for batch, by_size in targets.items():
        for size, target in zip(models.DENSE, by_size, strict=True):
            yield race(size, models.dense(size), backend, batch, target)


def rows() -> Iterator[Row]:
    yield from _dense("numpy", NUMPY)
    yield race("LSTM", models.lstm(), "numpy", 1, 1)
    for batch in (1, 32):
        yield race("Atari CNN", models.atari_cnn(), "numpy", batch, 1 / 3)
    if "native" not in installed():
        raise Skip("the native backend is not installed")
    yield from _dense("native", NATIVE)
    yield race("LSTM", models.lstm(), "native", 1, None)
    for batch in (256, 4096):
        one, two = (models.bound(pr.load(models.dense("large"), "native", threads=n), batch) for n in (1, 2))
        yield speedup(f"native `Binding.run`, large, batch {batch:,}, `threads=2`", two, "one thread", one)
