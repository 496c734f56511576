"""Recurrent layers. A cell says what one step does; `_unroll` handles time, directions and layouts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
import onnx_ir as ir

from policyrunner.policies.graphs import attribute
from policyrunner.policies.ops import activations as f
from policyrunner.policies.ops.budget import reserve
from policyrunner.policies.ops.registry import op
from policyrunner.tensors import Array

Direction = Literal["forward", "reverse", "bidirectional"]
Activation: TypeAlias = Callable[[Array], Array]

# Each function, with the parameters that it takes from `activation_alpha` and `activation_beta`.
ACTIVATIONS: dict[str, tuple[Callable[..., Array], tuple[str, ...]]] = {
    "affine": (lambda x, alpha=1.0, beta=0.0: alpha * x + beta, ("alpha", "beta")),
    "elu": (f.elu, ("alpha",)),
    "hardsigmoid": (f.hard_sigmoid, ("alpha", "beta")),
    "leakyrelu": (f.leaky_relu, ("alpha",)),
    "relu": (f.relu, ()),
    "scaledtanh": (lambda x, alpha=1.0, beta=1.0: alpha * np.tanh(beta * x), ("alpha", "beta")),
    "sigmoid": (f.sigmoid, ()),
    "softplus": (f.softplus, ()),
    "softsign": (f.softsign, ()),
    "tanh": (np.tanh, ()),
    "thresholdedrelu": (f.thresholded_relu, ("alpha",)),
}


def product_by_rows(x: Array, w: Array) -> Array:
    """`x @ w` one row at a time. BLAS adds in an order that depends on the number of rows that it gets."""
    return (np.ascontiguousarray(x)[..., None, :] @ w)[..., 0, :]


@dataclass(frozen=True)
class Pass:
    """What a cell needs to run in one direction."""

    index: int
    r: Array  # the recurrent weights, as (hidden, gates * hidden)
    r_bias: Array
    activations: Sequence[Activation]
    clip: Activation
    product: Callable[[Array, Array], Array]


Cell: TypeAlias = Callable[..., tuple[Array, ...]]  # (pass, projected input, *state) -> state


def _activations(names: Sequence[str], **parameters: Sequence[float]) -> Iterator[Activation]:
    unused = {name: list(values) for name, values in parameters.items()}
    for name in names:
        function, takes = ACTIVATIONS[name.lower()]
        yield partial(function, **{key: unused[key].pop(0) for key in takes if unused[key]})


def _unroll(
    cell: Cell,
    usual: tuple[str, ...],
    inputs: tuple[Array, Array, Array, Array | None, Array | None],
    initial: Sequence[Array | None],
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    product: Callable[[Array, Array], Array] = np.matmul,
) -> tuple[Array, ...]:
    x, w, r, b, lengths = inputs
    x = x.swapaxes(0, layout)
    steps, batch, directions, hidden = *x.shape[:2], len(w), r.shape[-1]
    if lengths is not None and ((lengths < 0) | (lengths > steps)).any():
        raise ValueError(f"sequence lengths must be from 0 to {steps}")
    reserve((steps, directions, batch, w.shape[1]), x.dtype)
    biases = np.zeros((directions, 2, w.shape[1]), x.dtype) if b is None else b.reshape(directions, 2, -1)
    functions = list(_activations(activations or usual * 2, alpha=activation_alpha, beta=activation_beta))
    bound: Activation = (lambda z: z) if clip is None else (lambda z: np.clip(z, -clip, clip))
    y = np.zeros((steps, directions, batch, hidden), x.dtype)
    finals = np.zeros((len(initial), directions, batch, hidden), x.dtype)
    for d in range(directions):
        run = Pass(d, r[d].T, biases[d, 1], functions[d * len(usual) :][: len(usual)], bound, product)
        projected = product(x, w[d].T) + biases[d, 0]
        state = tuple(finals[0, d] if s is None else s.swapaxes(0, layout)[d] for s in initial)
        for t in reversed(range(steps)) if d or direction == "reverse" else range(steps):
            new = cell(run, projected[t], *state)
            live = True if lengths is None else (t < lengths)[:, None]
            state = tuple(np.where(live, after, before) for after, before in zip(new, state, strict=True))
            y[t, d] = np.where(live, new[0], 0)
        finals[:, d] = state if lengths is None else np.where(lengths[:, None] > 0, state, 0)
    return y.transpose(2, 0, 1, 3) if layout else y, *(final.swapaxes(0, layout) for final in finals)


def _refuses(node: ir.Node) -> str | None:
    if unknown := [name for name in attribute(node, "activations", ()) if name.lower() not in ACTIVATIONS]:
        return f"the activation {unknown[0]!r} is not supported"
    if (direction := attribute(node, "direction", "forward")) not in get_args(Direction):
        return f"the direction {direction!r} is not supported"
    return None


@op("RNN", widens=True, refuses=_refuses)
def rnn(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    **shared: Any,
) -> tuple[Array, ...]:
    def cell(run: Pass, projected: Array, h: Array) -> tuple[Array]:
        return (run.activations[0](run.clip(projected + run.product(h, run.r) + run.r_bias)),)

    return _unroll(cell, ("Tanh",), (x, w, r, b, lengths), [initial_h], **shared)


@op("GRU", widens=True, refuses=_refuses)
def gru(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    *,
    linear_before_reset: int = 0,
    **shared: Any,
) -> tuple[Array, ...]:
    cut = 2 * r.shape[-1]

    def cell(run: Pass, projected: Array, h: Array) -> tuple[Array]:
        gate, squash = run.activations
        gates = gate(run.clip(projected[:, :cut] + run.product(h, run.r[:, :cut]) + run.r_bias[:cut]))
        update, reset = gates[:, : cut // 2], gates[:, cut // 2 :]
        recalled = run.product(h if linear_before_reset else reset * h, run.r[:, cut:]) + run.r_bias[cut:]
        candidate = squash(
            run.clip(projected[:, cut:] + (reset * recalled if linear_before_reset else recalled))
        )
        return ((1 - update) * candidate + update * h,)

    return _unroll(cell, ("Sigmoid", "Tanh"), (x, w, r, b, lengths), [initial_h], **shared)


@op("LSTM", widens=True, refuses=_refuses)
def lstm(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    initial_c: Array | None = None,
    peepholes: Array | None = None,
    *,
    input_forget: int = 0,
    **shared: Any,
) -> tuple[Array, ...]:
    def cell(run: Pass, projected: Array, h: Array, c: Array) -> tuple[Array, Array]:
        gate, squash, emit = run.activations
        sums = (projected + run.product(h, run.r) + run.r_bias).reshape(len(h), 4, h.shape[1])

        def open_gate(index: int, c: Array) -> Array:
            peek = 0 if peepholes is None else peepholes[run.index].reshape(3, -1)[index] * c
            return gate(run.clip(sums[:, index] + peek))

        enter = open_gate(0, c)
        keep = 1 - enter if input_forget else open_gate(2, c)
        c = keep * c + enter * squash(run.clip(sums[:, 3]))
        return open_gate(1, c) * emit(c), c

    return _unroll(cell, ("Sigmoid", "Tanh", "Tanh"), (x, w, r, b, lengths), [initial_h, initial_c], **shared)
