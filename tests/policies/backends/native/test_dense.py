"""Dense layers at awkward sizes, on each vector width that this machine can run."""

import numpy as np
import pytest

from tests.policies.backends.native.support import check, compiled, each_target, guarded_run, typed
from tests.support.models import mlp, normal


@each_target
@pytest.mark.parametrize(
    ("widths", "activation"),
    [((1, 17, 65, 1), "Tanh"), ((3, 130, 530, 6), "Relu"), ((33, 15, 64, 47, 3), "LeakyRelu")],
)
def test_odd_widths(target, widths, activation):
    check(mlp(*widths, activation=activation, last="Tanh", batch="batch"), target, batch=59)


@each_target
def test_float64(target):
    weights = {
        "w": normal(5, 41).astype(float),
        "v": normal(41, 3).astype(float),
        "b": normal(3).astype(float),
    }
    body = "z = MatMul(x, w) h = Relu(z) y = Gemm(h, v, b) small = Cast<to=1>(y)"
    check(typed("double[batch, 5] x", body, "y, small", **weights), target, tolerance=1e-12)


def test_weights_on_the_left_make_a_dense_layer_too():
    """Term by term, these 2,200,000 products would be too many for a row."""
    weights = {"w": normal(1100, 1000) / 32, "v": normal(1100) / 32}
    check(typed("float[batch, 1000, 2] x", "h = MatMul(w, x) y = MatMul(v, h)", "y, h", **weights), batch=3)


@pytest.mark.parametrize("branch", ["Mul(x, scale)", "Neg(turned)", "Add(x, first)", "Neg(x)"])
def test_a_branch_that_is_written_before_the_layer_that_it_joins(branch):
    """It is fused with the sum, which is no epilogue if that brings in a constant or moved elements."""
    body = f"""turned = Gather<axis=1>(x, back) first = Gather<axis=1>(x, zero) skip = {branch}
               h = MatMul(x, w) y = Add(h, skip)"""
    weights = {"w": normal(5, 5), "scale": normal(5), "back": np.arange(5)[::-1], "zero": np.int64([0])}
    check(typed("float[batch, 5] x", body, **weights))


def test_a_row_has_the_same_bits_at_every_batch_size():
    program = compiled(mlp(17, 100, 70, 6, activation="Relu", batch="batch"))
    x = normal(110, 17)
    (whole,) = program.run([x])
    for batch in range(110):
        assert guarded_run(program, [x[:batch]])[0].tobytes() == whole[:batch].tobytes()


@pytest.mark.parametrize("batch", [1, 6])
def test_skipping_zeros_changes_nothing(batch):
    """A single row skips the zeros that a Relu leaves, and a tile of six does not."""

    def answer(x, w):
        program = compiled(
            typed("float[batch, 3] x", "h = Relu(x) y = MatMul(h, w)", w=np.float32(w)[:, None])
        )
        return program.run([np.float32([x] * batch)])[0][0, 0]

    assert np.isnan(answer([0, np.nan, 0], [1, 1, 1]))
    assert np.isnan(answer([-1, 1, 1], [np.inf, 1, 1]))
    assert not np.signbit(answer([1e-30, 0, 0], [-1e-30, 1, 1]))


@each_target
@pytest.mark.parametrize(("depth", "width"), [(32, 64), (130, 101), (600, 530)])
def test_wide_layers_after_a_relu(target, depth, width):
    """Their sums may wait in the result between slabs, which must not trouble an epilogue or float64."""
    weights = {"w": normal(depth, width) / depth, "v": normal(depth, 37).astype(float)}
    body = """on = Relu(x) h = MatMul(on, w) sum = Add(h, skip) y = Relu(sum)
              long = Cast<to=11>(x) up = Relu(long) z = MatMul(up, v)"""
    check(typed(f"float[batch, {depth}] x, float[batch, {width}] skip", body, "y, z", **weights), target, 50)
