"""From raw observations to the model's observation inputs."""

import numpy as np
import onnx_ir as ir
from gymnasium import spaces

from policyrunner.agents.contract import Input
from policyrunner.agents.decision.nodes import GraphDraft, joint_order, shape, size
from policyrunner.agents.decision.status import FINITE, Status
from policyrunner.agents.errors import ContractError
from policyrunner.agents.normalization import Normalization
from policyrunner.agents.spaces import INDEX_TYPES, Space, branches, leaves, shape_of, starts
from policyrunner.policies.graphs import dtype_of
from policyrunner.tensors import Array
from policyrunner.tensors.errors import did_you_mean


def describe_leaf(key: str) -> str:
    return f"the observation's entry {key!r}" if key else "the observation"


class Observations:
    """Adds a graph input for each leaf that is used, and prepares the model's inputs from them."""

    def __init__(
        self, draft: GraphDraft, status: Status, space: Space, normalization: Normalization | None
    ) -> None:
        self.draft = draft
        self.status = status
        self.normalization = normalization
        self.leaves = leaves(space)
        self.inputs: dict[str, ir.Value] = {}

    def leaf(self, key: str) -> ir.Value:
        """A leaf as the env gives it."""
        if key not in self.leaves:
            hint = "it has no entries, so name none" if "" in self.leaves else did_you_mean(key, self.leaves)
            raise ContractError(f"the observation has no entry {key!r}; {hint}")
        if key not in self.inputs:
            space = self.leaves[key]
            name = f"obs.{key}" if key else "obs"
            self.inputs[key] = self.draft.input(name, np.dtype(space.dtype), shape_of(space))
            self._watch(key, space, self.inputs[key])
        return self.inputs[key]

    def prepare(self, name: str) -> ir.Value:
        """What one of the model's inputs is fed, but for its final type and shape."""
        draft, fed = self.draft, self.draft.contract.inputs[name]
        parts = [self._arranged(key, fed) for key in fed.keys or self.leaves]
        if not parts:
            raise ContractError("the observation space holds no numbers; use an env that observes arrays")
        value = draft.join(parts, np.result_type(*map(dtype_of, parts)))
        value = draft.take(
            value, joint_order(draft.contract.joints, fed.joints_at, size(value), to_model=True)
        )
        if self.normalization and name in self.normalization.inputs(draft.contract):
            value = self._normalized(name, value, self.normalization.table(draft.contract, name))
        if fed.scale not in (None, 1):
            wide = dtype_of(draft.model_inputs[name]) == np.float64
            value = draft.affine(
                draft.cast(value, np.float64) if wide else draft.floating(value), fed.scale, 0
            )
        return value

    def _watch(self, key: str, space: Space, value: ir.Value) -> None:
        what = describe_leaf(key)
        if choices := branches(space):
            first = starts(space)
            self.status.watch_range(
                value, first, first + choices - 1, f"{what} is outside {space}", "check the env"
            )
        elif dtype_of(value).kind == "f":
            cause, remedy = f"{what} is NaN or infinite", "the simulation may have diverged"
            self.status.watch(value, FINITE, cause, remedy, entries=np.arange(size(value)))

    def _arranged(self, key: str, fed: Input) -> ir.Value:
        draft, value, space = self.draft, self.leaf(key), self.leaves[key]
        if isinstance(space, INDEX_TYPES):
            if fed.one_hot:
                return draft.one_hot(value, branches(space), starts(space))
            # A bad index has to reach the status, so it must not fail in a table look-up first.
            first = starts(space)
            value = draft.clip(draft.join([value], np.int64), first, first + branches(space) - 1)
            return draft.affine(value, 1, -first) if fed.from_zero else value
        if fed.flip_channels and isinstance(space, spaces.Box):
            value = self._flipped(value, key)
        if fed.transpose is None:
            return value
        if sorted(fed.transpose) != list(range(len(shape(value)))):
            raise ContractError(
                f"transpose {list(fed.transpose)} does not fit the shape {shape(value)}; name each axis once"
            )
        return draft.op("Transpose", value, perm=list(fed.transpose)) if len(fed.transpose) > 1 else value

    def _flipped(self, value: ir.Value, key: str) -> ir.Value:
        sizes = shape(value)
        if len(sizes) < 3 or 3 not in (sizes[0], sizes[-1]):
            raise ContractError(
                f"{describe_leaf(key)}, of shape {sizes}, has no RGB channels; unset flip_channels"
            )
        return self.draft.op(
            "Gather", value, np.array([2, 1, 0]), axis=len(sizes) - 1 if sizes[-1] == 3 else 0
        )

    def _normalized(self, name: str, value: ir.Value, table: Array) -> ir.Value:
        """In float64, as trainers do: a tiny deviation would magnify the rounding of the mean."""
        draft, (mean, deviation, clip, leeway) = self.draft, table
        value = draft.affine(draft.cast(value, np.float64), 1, -mean)
        if (still := np.flatnonzero(np.isfinite(leeway))).size:
            self.status.watch(
                draft.take(value, still),
                leeway[still],
                f"input {name!r} never varied in training, according to {self.normalization}, but now does",
                "normalising blows those entries up, so use the env version and arguments of training",
                entries=still,
                fatal=False,
            )
        value = draft.op("Div", value, draft.numbers(deviation, value))
        return draft.clip(value, -clip, clip) if np.isfinite(clip).any() else value
