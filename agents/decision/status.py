"""The status output: a flag for each watched number, true while it is as it should be.

Every check is brought into the form `|x| <= limit`, which NaN fails. So all of them together cost three
nodes, and the agent reads one array that it only looks into when a flag is down.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from policyrunner.agents.decision.nodes import GraphDraft, size
from policyrunner.policies.graphs import constant, describe, dtype_of, reads, subgraphs
from policyrunner.tensors import Array

FINITE = float(np.finfo(np.float32).max)
NAN_REMEDY = "check the model's weights and the scale of the observation"

_MAX_FLAGS = 1024  # of one value; a larger one, such as an image, gets a single flag
_HIDE_NAN = frozenset(
    {"ArgMax", "ArgMin", "TopK", "Hardmax", "Clip", "Min", "Max", "Sign"}
    | {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
)


@dataclass(frozen=True)
class Watch:
    """Some flags of the status, and what it means when one is down."""

    columns: slice
    cause: str
    remedy: str
    entries: Array | None  # the index that each flag stands for, where that tells the user something
    fatal: bool

    def explain(self, flags: Array) -> str:
        """The message for one row of the status."""
        if self.entries is None:
            return f"{self.cause}; {self.remedy}"
        down = self.entries[~flags[self.columns]].tolist()
        listed = ", ".join(map(str, down[:24])) + (f" and {len(down) - 24} more" if len(down) > 24 else "")
        return f"{self.cause} at {'index' if len(down) == 1 else 'indices'} {listed}; {self.remedy}"


class Status:
    """Gathers checks. Of several that fail, the one added first is reported."""

    def __init__(self, draft: GraphDraft) -> None:
        self.draft = draft
        self.watches: list[Watch] = []
        self._values: list[ir.Value] = []
        self._limits: list[float] = []

    def watch(
        self,
        value: ir.Value,
        limit: ArrayLike,
        cause: str,
        remedy: str,
        *,
        entries: Array | None = None,
        fatal: bool = True,
    ) -> None:
        """Require `|value| <= limit`: `FINITE` refuses NaN and infinity, and infinity only NaN."""
        limits = np.broadcast_to(limit, size(value))
        if len(limits) > _MAX_FLAGS:
            value, limits, entries = self._faults(value, limits), np.array([0.0]), None
        start = len(self._limits)
        self.watches.append(Watch(slice(start, start + len(limits)), cause, remedy, entries, fatal))
        self._values.append(value)
        self._limits += limits.tolist()

    def watch_range(self, value: ir.Value, low: ArrayLike, high: ArrayLike, cause: str, remedy: str) -> None:
        """Require whole numbers to lie between `low` and `high`."""
        draft, half = self.draft, np.subtract(high, low) / 2
        centred = draft.affine(draft.flat(draft.cast(value, np.float32)), 1, -np.add(low, half))
        self.watch(centred, half, cause, remedy, entries=np.arange(size(value)) if size(value) > 1 else None)

    def watch_hidden(self, nodes: Iterable[ir.Node]) -> None:
        """Look for NaN ahead of the nodes that would turn it into a legal-looking number."""
        for node in filter(_hides_nan, nodes):
            for value in reads(node):
                if constant(value) is None and _is_sized_float(value) and value not in self._values:
                    self.watch(
                        value, math.inf, f"the network gives NaN ahead of {describe(node)}", NAN_REMEDY
                    )

    def output(self) -> ir.Value | None:
        """The flags; None if there is nothing to watch."""
        if not self._values:
            return None
        return self._within(self.draft.join(self._values, np.float32), self._limits)

    def _within(self, value: ir.Value, limits: ArrayLike) -> ir.Value:
        return self.draft.op("LessOrEqual", self.draft.op("Abs", value), self.draft.numbers(limits, value))

    def _faults(self, value: ir.Value, limits: Array) -> ir.Value:
        draft = self.draft
        faults = draft.op("Not", self._within(draft.join([value], np.float32), limits))
        return draft.op("ReduceMax", draft.cast(faults, np.float32), keepdims=1)


def _hides_nan(node: ir.Node) -> bool:
    if node.op_type == "Cast":
        return node.outputs[0].dtype is not None and not node.outputs[0].dtype.is_floating_point()
    return node.op_type in _HIDE_NAN or any(_hides_nan(inner) for graph in subgraphs(node) for inner in graph)


def _is_sized_float(value: ir.Value) -> bool:
    sized = value.shape is not None and value.shape.is_static() and size(value) > 0
    return sized and isinstance(value.type, ir.TensorType) and dtype_of(value).kind == "f"
