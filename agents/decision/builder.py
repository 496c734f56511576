"""Adds nodes to a decision graph, and gathers its checks into one output.

That output, the status, has a flag for each watched number, true while it is as it should be. Every check is
brought into the form `|x| <= limit`, which NaN fails. So all of them together cost three nodes, and the agent
reads one array that it only looks into when a flag is down.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

from policyrunner.agents.contract import Contract, Joints
from policyrunner.agents.errors import ContractError
from policyrunner.policies.graphs import constant, describe, dtype_of, reads, static_shape, subgraphs
from policyrunner.policies.graphs.builder import Builder
from policyrunner.policies.graphs.model import Model
from policyrunner.policies.graphs.traits import CASTS, HIDES_NAN, has
from policyrunner.tensors import Array

FINITE = float(np.finfo(np.float32).max)
NAN_REMEDY = "check the model's weights and the scale of the observation"

Subject: TypeAlias = Literal["observation", "mask", "output"]  # what a check is about

_MAX_FLAGS = 1024  # of one value; a larger one, such as an image, gets a single flag


def shape(value: ir.Value) -> tuple[int, ...]:
    """A value's shape, which has to be fixed."""
    if (found := static_shape(value)) is None:
        raise ContractError(f"the shape of {value.name!r} depends on values; use an output of a fixed shape")
    return found


def size(value: ir.Value) -> int:
    return math.prod(shape(value))


def joint_order(joints: Joints, starts: Sequence[int] | None, total: int, *, to_model: bool) -> Array:
    """For each of `total` numbers on one side, its place on the other. Inference has checked the names."""
    order = np.arange(total)
    wanted, given = (joints.model, joints.env) if to_model else (joints.env, joints.model)
    if wanted and given and wanted != given:
        for start in starts or ():
            order[start : start + len(given)] = [start + given.index(name) for name in wanted]
    return order


@dataclass(frozen=True)
class Watch:
    """Some flags of the status, and what it means when one is down."""

    columns: slice
    cause: str
    remedy: str
    entries: Array | None  # the index that each flag stands for, where that tells the user something
    fatal: bool
    subject: Subject

    def explain(self, flags: Array) -> str:
        """The message for one row of the status."""
        if self.entries is None:
            return f"{self.cause}; {self.remedy}"
        down = self.entries[~flags[self.columns]].tolist()
        listed = ", ".join(map(str, down[:24])) + (f" and {len(down) - 24} more" if len(down) > 24 else "")
        return f"{self.cause} at {'index' if len(down) == 1 else 'indices'} {listed}; {self.remedy}"


class DecisionBuilder(Builder):
    """The model for one agent, the contract to carry out, and the inputs and checks added so far."""

    def __init__(self, model: Model, contract: Contract, deterministic: bool) -> None:
        self.model_inputs = {str(value.name): value for value in model.graph.inputs}
        self.model_outputs = {str(value.name): value for value in model.graph.outputs}
        super().__init__(model.ir)
        self.contract = contract
        self.deterministic = deterministic
        self.noise: dict[ir.Value, Any] = {}  # the inputs to draw for, each with its kind
        self.watches: list[Watch] = []
        self._watched: list[ir.Value] = []
        self._limits: list[float] = []

    def draw(self, kind: str, like: ir.Value) -> ir.Value:
        """A new input of noise."""
        value = self.input(f"noise.{len(self.noise)}", dtype_of(like), shape(like))
        self.noise[value] = kind
        return value

    def numbers(self, values: ArrayLike, like: ir.Value) -> ir.Value:
        """A constant of another value's type; a single number if all are equal, which is cheaper to apply."""
        array = np.asarray(values).astype(dtype_of(like))
        return self.constant(np.array(array.flat[0]) if (array == array.flat[0]).all() else array)

    def convert(self, value: ir.Value, dtype: DTypeLike, sizes: Sequence[int]) -> ir.Value:
        """The value as another type, and in another shape."""
        return self.reshape(self.cast(value, dtype), sizes)

    def flat(self, value: ir.Value) -> ir.Value:
        return self.reshape(value, (size(value),))

    def floating(self, value: ir.Value) -> ir.Value:
        """The value as float32, unless it is float64."""
        return value if dtype_of(value) == np.float64 else self.cast(value, np.float32)

    def join(self, values: Sequence[ir.Value], dtype: DTypeLike) -> ir.Value:
        """Several values end to end."""
        parts = [self.flat(self.cast(value, np.dtype(dtype))) for value in values]
        return self.op("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]

    def take(self, value: ir.Value, places: ArrayLike) -> ir.Value:
        """Some numbers of the flattened value, shaped like `places`, by the cheapest node that does it."""
        wanted = np.asarray(places, np.int64)
        first, picked = int(wanted.flat[0]), self.flat(value)
        if not np.array_equal(wanted.ravel(), np.arange(first, first + wanted.size)):
            picked = self.op("Gather", picked, wanted.ravel(), axis=0)
        elif wanted.size < size(value):
            start, end, axis = (np.array([n], np.int64) for n in (first, first + wanted.size, 0))
            picked = self.op("Slice", picked, start, end, axis)
        return self.reshape(picked, wanted.shape)

    def clip(self, value: ir.Value, low: ArrayLike, high: ArrayLike) -> ir.Value:
        """The value within bounds, which may differ from entry to entry."""
        least, most = self.numbers(low, value), self.numbers(high, value)
        if shape(least) == shape(most) == ():
            return self.op("Clip", value, least, most)
        return self.op("Min", self.op("Max", value, least), most)

    def affine(self, value: ir.Value, factor: ArrayLike, offset: ArrayLike) -> ir.Value:
        """`value * factor + offset`, without the nodes that would change nothing."""
        if np.any(np.not_equal(factor, 1)):
            value = self.op("Mul", value, self.numbers(factor, value))
        return self.op("Add", value, self.numbers(offset, value)) if np.any(offset) else value

    def one_hot(self, indices: ir.Value, branches: Sequence[int], starts: ArrayLike = 0) -> ir.Value:
        """For each choice of each branch, whether it is that branch's index."""
        owners = np.repeat(np.arange(len(branches)), branches)
        firsts = np.broadcast_to(starts, len(branches))
        choices = np.concatenate([np.arange(n) for n in branches]) + firsts[owners]
        spread = self.take(self.cast(indices, np.int64), owners if len(branches) > 1 else [0])
        return self.op("Equal", spread, choices.astype(np.int64))

    def watch(
        self,
        value: ir.Value,
        limit: ArrayLike,
        cause: str,
        remedy: str,
        *,
        entries: Array | None = None,
        fatal: bool = True,
        subject: Subject = "output",
    ) -> None:
        """Require `|value| <= limit`: `FINITE` refuses NaN and infinity, and infinity only NaN.

        Of several checks that fail, the one added first is reported.
        """
        limits = np.broadcast_to(limit, size(value))
        if len(limits) > _MAX_FLAGS:
            value, limits, entries = self._faults(value, limits), np.array([0.0]), None
        start = len(self._limits)
        self.watches.append(Watch(slice(start, start + len(limits)), cause, remedy, entries, fatal, subject))
        self._watched.append(value)
        self._limits += limits.tolist()

    def watch_range(
        self,
        value: ir.Value,
        low: ArrayLike,
        high: ArrayLike,
        cause: str,
        remedy: str,
        subject: Subject = "output",
    ) -> None:
        """Require whole numbers to lie between `low` and `high`."""
        half = np.subtract(high, low) / 2
        centred = self.affine(self.flat(self.cast(value, np.float32)), 1, -np.add(low, half))
        entries = np.arange(size(value)) if size(value) > 1 else None
        self.watch(centred, half, cause, remedy, entries=entries, subject=subject)

    def watch_hidden(self, nodes: Iterable[ir.Node]) -> None:
        """Look for NaN ahead of the nodes that would turn it into a legal-looking number."""
        for node in filter(_hides_nan, nodes):
            for value in reads(node):
                if constant(value) is None and _is_sized_float(value) and value not in self._watched:
                    cause = f"the network gives NaN ahead of {describe(node)}"
                    self.watch(value, math.inf, cause, NAN_REMEDY)

    def status(self) -> ir.Value | None:
        """The flags; None if there is nothing to watch."""
        if not self._watched:
            return None
        return self._within(self.join(self._watched, np.float32), self._limits)

    def _within(self, value: ir.Value, limits: ArrayLike) -> ir.Value:
        return self.op("LessOrEqual", self.op("Abs", value), self.numbers(limits, value))

    def _faults(self, value: ir.Value, limits: Array) -> ir.Value:
        faults = self.op("Not", self._within(self.join([value], np.float32), limits))
        return self.op("ReduceMax", self.cast(faults, np.float32), keepdims=1)


def _hides_nan(node: ir.Node) -> bool:
    if has(node, CASTS):
        return node.outputs[0].dtype is not None and not node.outputs[0].dtype.is_floating_point()
    return has(node, HIDES_NAN) or any(_hides_nan(inner) for graph in subgraphs(node) for inner in graph)


def _is_sized_float(value: ir.Value) -> bool:
    sized = value.shape is not None and value.shape.is_static() and size(value) > 0
    return sized and isinstance(value.type, ir.TensorType) and dtype_of(value).kind == "f"
