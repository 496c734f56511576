"""Branches and loops."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from policyrunner.policies.graphs import dims, dtype_of
from policyrunner.policies.ops.budget import count_iteration, current_limits, reserve
from policyrunner.policies.ops.registry import Ints, op
from policyrunner.tensors import Array

# A loop with no trip count within the limit may be endless. So that a heavy one is refused as soon as a
# light one, a turn counts once more for each node of the body, and for every so many bytes that it reads.
BYTES_PER_TURN = 2**16


@dataclass(frozen=True)
class Body:
    """A subgraph, as an operator gets it: ready to run on its own inputs."""

    run: Callable[..., list[Array]]
    graph: ir.Graph
    nbytes: int  # of its constants and of what it reads from outside


class Collector:
    """Gathers what each turn of a loop gives for a body's last outputs."""

    def __init__(self, body: Body, first: int) -> None:
        self.values = body.graph.outputs[first:]
        self.turns: list[Sequence[Array]] = []

    def add(self, results: Sequence[Array]) -> None:
        self.turns.append(results)
        for result in results:
            reserve((len(self.turns), result.size), result.dtype)

    def stacked(self) -> list[Array]:
        if self.turns:
            return [np.stack(column) for column in zip(*self.turns, strict=True)]
        shapes = [[dim if isinstance(dim, int) else 0 for dim in dims(value) or ()] for value in self.values]
        return [np.empty((0, *shape), dtype_of(v)) for shape, v in zip(shapes, self.values, strict=True)]


@op("If")
def if_(cond: Array, *, then_branch: Body, else_branch: Body) -> list[Array]:
    return (then_branch if cond.item() else else_branch).run()


@op("Loop")
def loop(trips: Array | None = None, cond: Array | None = None, *initial: Array, body: Body) -> list[Array]:
    going, state = np.array(True) if cond is None else cond, list(initial)
    collector = Collector(body, 1 + len(state))
    is_open = trips is None or trips.item() > current_limits().loop_iterations
    nodes = sum(1 for _ in body.graph.all_nodes()) if is_open else 0
    for turn in itertools.count() if trips is None else range(trips.item()):
        if not going.item():
            break
        nbytes = body.nbytes + sum(x.nbytes for x in state) if is_open else 0
        count_iteration(1 + nodes + nbytes // BYTES_PER_TURN)
        going, *results = body.run(np.array(turn, np.int64), going, *state)
        state = results[: len(state)]
        collector.add(results[len(state) :])
    return [*state, *collector.stacked()]


@op("Scan", since=9)
def scan(
    *inputs: Array,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> list[Array]:
    state = list(inputs[:-num_scan_inputs])
    scanned = itertools.zip_longest(inputs[len(state) :], scan_input_axes, scan_input_directions)
    sequences = [np.moveaxis(x, axis or 0, 0)[:: -1 if back else 1] for x, axis, back in scanned]
    if len({len(sequence) for sequence in sequences}) > 1:
        raise ValueError(f"the scanned inputs differ in length: {[len(x) for x in sequences]}")
    collector = Collector(body, len(state))
    for turn in range(len(sequences[0])):
        count_iteration()
        results = body.run(*state, *(sequence[turn, ...] for sequence in sequences))
        state = results[: len(state)]
        collector.add(results[len(state) :])
    gathered = itertools.zip_longest(collector.stacked(), scan_output_axes, scan_output_directions)
    return [*state, *(np.moveaxis(y[:: -1 if back else 1], 0, axis or 0) for y, axis, back in gathered)]


@op("Scan", since=8)
def scan_8(
    lengths: Array | None, *inputs: Array, body: Body, num_scan_inputs: int, directions: Ints = ()
) -> list[Array]:
    """At opset 8 every input has a batch axis first, and sequences that end early are padded."""
    states, steps = len(inputs) - num_scan_inputs, inputs[-1].shape[1]
    rows = []
    for row in range(len(inputs[0])):
        length = steps if lengths is None else int(lengths[row])
        operands = [*(x[row, ...] for x in inputs[:states]), *(x[row, :length] for x in inputs[states:])]
        results = scan(
            *operands, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions
        )
        padded = [np.pad(y, [(0, steps - length)] + [(0, 0)] * (y.ndim - 1)) for y in results[states:]]
        rows.append([*results[:states], *padded])
    return [np.stack(column) for column in zip(*rows, strict=True)]
