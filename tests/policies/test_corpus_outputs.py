"""Every working model of the corpus, on every backend, against onnxruntime on the untouched file."""

import numpy as np
import pytest

import policyrunner as pr
from tests.support import corpus, models

WINDOW = 10  # the one model with open sizes besides the batch takes ten past steps
CASES = [*corpus.cases("trained"), *corpus.cases("wild", lambda case: case["inputs"])]


def sampled_values(graph):
    """All that depends on a sampling node. The files' nodes are in order."""
    found = set()
    for node in graph.node:
        inner = any(
            sampled_values(each.g) or found & {x for n in each.g.node for x in n.input}
            for each in node.attribute
        )
        if inner or node.op_type.startswith(("Random", "Multinomial")) or found & set(node.input):
            found.update(node.output)
    return found


def made_up(spec, batch, rng):
    shape = [
        n if isinstance(n, int) else batch if axis == (spec.batch_axis or 0) else WINDOW
        for axis, n in enumerate(spec.shape)
    ]
    if "mask" in spec.name or spec.dtype.kind == "b":
        return (rng.random(shape) < 0.8).astype(spec.dtype)
    if spec.dtype.kind != "f":
        return (
            np.ones(shape)
            if "seq_lens" in spec.name
            else rng.integers(0, 256 if len(shape) == 4 else 2, shape)
        ).astype(spec.dtype)
    return (rng.random(shape) if len(shape) == 4 else rng.standard_normal(shape)).astype(spec.dtype)


def judged(session, policy, feeds, batch):
    """In padded chunks of the first size that the file accepts."""
    ranks = {value.name: len(value.shape) for value in session.get_inputs()}
    fixed = [value.shape[0] for value in session.get_inputs()[:1] if isinstance(value.shape[0], int)]

    def chunk(start, size):
        rows = np.arange(start, start + size).clip(max=batch - 1)
        taken = {spec.name: feeds[spec.name].take(rows, spec.batch_axis or 0) for spec in policy.inputs}
        return session.run(None, {name: x if x.ndim == ranks[name] else x[0] for name, x in taken.items()})

    for size in (1, 4, *fixed):
        try:
            chunks = [chunk(start, size) for start in range(0, batch, size)]
        except Exception:
            continue
        for spec, parts in zip(policy.outputs, zip(*chunks, strict=True), strict=True):
            if spec.batch_axis is None and all(isinstance(n, int) for n in spec.shape):
                yield spec.name, parts[0]
            else:
                join = np.concatenate if parts[0].ndim == len(spec.shape) else np.stack
                yield spec.name, join(parts, spec.batch_axis or 0).take(range(batch), spec.batch_axis or 0)
        return
    pytest.fail("onnxruntime accepts no batch size")


@pytest.mark.parametrize("case", CASES)
def test_outputs_match_at_batch_1_7_and_64(case):
    policies = [pr.load(case["path"], backend) for backend in models.BACKENDS]
    session, rng = models.session(case["path"]), np.random.default_rng(0)
    sampled = sampled_values(policies[0].source.proto.graph)
    for batch in (1, 7, 64):
        feeds = {spec.name: made_up(spec, batch, rng) for spec in policies[0].inputs}
        expected = dict(judged(session, policies[0], feeds, batch))
        for backend, policy in zip(models.BACKENDS, policies, strict=True):
            found = policy.run(feeds)
            assert list(found) == list(expected)
            for name, wanted in expected.items():
                where = f"{name} on {backend} at batch {batch}"
                assert (found[name].shape, found[name].dtype) == (wanted.shape, wanted.dtype), where
                if name not in sampled:
                    np.testing.assert_allclose(found[name], wanted, rtol=1e-4, atol=1e-4, err_msg=where)
