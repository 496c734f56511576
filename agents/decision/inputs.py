"""From raw observations, and from what earlier steps left, to the model's inputs."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
from gymnasium import spaces
from numpy.typing import DTypeLike

from policyrunner.agents.contract import Input, is_permutation
from policyrunner.agents.decision.actions import Decoded
from policyrunner.agents.decision.builder import FINITE, NAN_REMEDY, DecisionBuilder, joint_order, shape, size
from policyrunner.agents.errors import ContractError
from policyrunner.agents.normalization import Normalization
from policyrunner.agents.spaces import INDEX_TYPES, Space, branches, leaf_name, leaves, shape_of, starts
from policyrunner.policies.analysis.memory import FIRST_STATE, FrozenState
from policyrunner.policies.graphs import dtype_of, input_at
from policyrunner.tensors import Array

STATE_ROLES = ("memory", "previous_action", "first_step", "step")


def _describe_leaf(key: str) -> str:
    return f"the observation's entry {key!r}" if key else "the observation"


class States:
    """Adds a graph input for each state, which is zero at an episode's start, and the value that follows."""

    def __init__(self, builder: DecisionBuilder, leaves: Mapping[str, Space]) -> None:
        self.builder = builder
        self.leaves = leaves
        self.inputs: dict[str, ir.Value] = {}  # by the name of the model's input, or by one of its own
        self._next: dict[str, ir.Value] = {}

    def add(self, name: str, dtype: DTypeLike, sizes: Sequence[int]) -> ir.Value:
        """A new state, without any axis of length 1, such as the model's batch axis."""
        kept = tuple(n for n in sizes if n != 1) or (1,)
        self.inputs[name] = self.builder.input(f"state_in.{len(self.inputs)}", dtype, kept)
        return self.inputs[name]

    def follow(self, name: str, value: ir.Value) -> None:
        """Give the next value of a state that serves none of the model's inputs."""
        self._next[name] = self.builder.reshape(value, shape(self.inputs[name]))

    def lift(self, frozen: FrozenState, from_constant: bool) -> None:
        """Carry the states of a recurrent node that starts from constants."""
        builder, node = self.builder, frozen.node
        operands = [input_at(node, place) for place in range(max(len(node.inputs), max(frozen.starts) + 1))]
        names = {place: f"{node.name}.{'hc'[place - FIRST_STATE]}" for place in frozen.starts}
        dtype = dtype_of(input_at(node, 0) or node.outputs[0])
        for place, start in frozen.starts.items():
            state = builder.reshape(self.add(names[place], dtype, start.shape), start.shape)
            if from_constant and start.any():
                steps = self.add(counter := f"{names[place]}.steps", np.int64, ())
                self.follow(counter, builder.op("Add", steps, 1))
                state = builder.op("Where", builder.op("Equal", steps, 0), start.astype(dtype), state)
            operands[place] = state
        attributes = {name: found.value for name, found in node.attributes.items()}
        lifted = builder.node(node.op_type, operands, attributes, outputs=3 if node.op_type == "LSTM" else 2)
        lifted.name, node.name = node.name, lifted.name
        for old, new in zip(node.outputs, lifted.outputs, strict=False):
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            builder.model_outputs.update(
                {k: new for k, value in builder.model_outputs.items() if value is old}
            )
        for place, name in names.items():
            after = lifted.outputs[place - FIRST_STATE + 1]
            builder.watch(after, FINITE, f"the network's memory {name!r} is NaN or infinite", NAN_REMEDY)
            self.follow(name, after)

    def prepare(self, name: str) -> ir.Value:
        """What one of the model's inputs is fed, but for its final type and shape."""
        builder = self.builder
        fed, target = builder.contract.inputs[name], builder.model_inputs[name]
        counts = fed.role in ("first_step", "step")
        dtype = np.dtype(np.int64) if counts else dtype_of(target)
        state = self.add(name, dtype, () if counts else shape(target))
        if not counts:
            return state
        if fed.role == "first_step":
            value = builder.op("Greater" if fed.invert else "Equal", state, 0)
        elif isinstance(fed.value, tuple):
            raise ContractError("a step counter starts at one number; correct its value")
        else:
            factor = 1 if fed.scale is None else fed.scale
            value = builder.affine(builder.cast(state, np.float64), factor, fed.value or 0)
        return builder.take(value, np.zeros(size(target)))

    def following(self, name: str, decoded: Mapping[str, Decoded]) -> ir.Value:
        """A state at the next step."""
        if name in self._next:
            return self._next[name]
        builder, fed, state = self.builder, self.builder.contract.inputs[name], self.inputs[name]
        if fed.role in ("first_step", "step"):
            return builder.op("Add", state, 1)
        if fed.role == "previous_action":
            parts = [self._action(key, decoded[key], fed.one_hot) for key in fed.keys or decoded]
        else:
            parts = [builder.model_outputs[str(fed.output)]]
        newest = builder.join(parts, dtype_of(state))
        if fed.role == "memory" and dtype_of(state).kind == "f":
            cause = f"the network's memory {fed.output!r} is NaN or infinite"
            builder.watch(newest, FINITE, cause, NAN_REMEDY)
        older = [builder.take(state, np.arange(size(newest), size(state)))] if (fed.window or 1) > 1 else []
        return builder.reshape(builder.join([*older, newest], dtype_of(state)), shape(state))

    def _action(self, key: str, decoded: Decoded, one_hot: bool | None) -> ir.Value:
        encodes = one_hot and isinstance(self.leaves[key], INDEX_TYPES)
        return self.builder.one_hot(decoded.own, branches(self.leaves[key])) if encodes else decoded.own


class Observations:
    """Adds a graph input for each leaf that is used, and prepares the model's inputs from them."""

    def __init__(self, states: States, space: Space, normalization: Normalization | None) -> None:
        self.builder = states.builder
        self.states = states
        self.normalization = normalization
        self.leaves = leaves(space)
        self.inputs: dict[str, ir.Value] = {}

    def leaf(self, key: str) -> ir.Value:
        """A leaf as the env gives it."""
        if key not in self.inputs:
            space, name = self.leaves[key], leaf_name("obs", key)
            self.inputs[key] = self.builder.input(name, np.dtype(space.dtype), shape_of(space))
            self._watch(key, space, self.inputs[key])
        return self.inputs[key]

    def prepare(self, name: str) -> ir.Value:
        """What one of the model's inputs is fed, but for its final type and shape."""
        builder, fed = self.builder, self.builder.contract.inputs[name]
        parts = [self._arranged(key, fed) for key in fed.keys or self.leaves]
        value = builder.join(parts, np.result_type(*map(dtype_of, parts)))
        order = joint_order(builder.contract.joints, fed.joints_at, size(value), to_model=True)
        value = builder.take(value, order)
        if self.normalization and name in self.normalization.inputs(builder.contract):
            table, frames = self.normalization.table(builder.contract, name)
            if frames is not None and fed.stack_padding in ("leading", "trailing"):
                oldest_first = frames if fed.stack_padding == "leading" else frames[::-1]
                value = self._normalized(name, value, table, self._present(name, value, oldest_first))
            else:
                value = self._normalized(name, value, table)
        if fed.scale not in (None, 1):
            wide = dtype_of(builder.model_inputs[name]) == np.float64
            value = builder.cast(value, np.float64) if wide else builder.floating(value)
            value = builder.affine(value, fed.scale, 0)
        return value

    def _watch(self, key: str, space: Space, value: ir.Value) -> None:
        what = _describe_leaf(key)
        if choices := branches(space):
            first, cause = starts(space), f"{what} is outside {space}"
            self.builder.watch_range(value, first, first + choices - 1, cause, "check the env", "observation")
        elif dtype_of(value).kind == "f":
            cause, remedy = f"{what} is NaN or infinite", "the simulation may have diverged"
            self.builder.watch(
                value, FINITE, cause, remedy, entries=np.arange(size(value)), subject="observation"
            )

    def _arranged(self, key: str, fed: Input) -> ir.Value:
        builder, value, space = self.builder, self.leaf(key), self.leaves[key]
        if isinstance(space, INDEX_TYPES):
            if fed.one_hot:
                return builder.one_hot(value, branches(space), starts(space))
            # A bad index has to reach the status, so it must not fail in a table look-up first.
            first = starts(space)
            value = builder.clip(builder.join([value], np.int64), first, first + branches(space) - 1)
            return builder.affine(value, 1, -first) if fed.from_zero else value
        if fed.flip_channels and isinstance(space, spaces.Box):
            value = self._flipped(value, key)
        if fed.transpose is None:
            return value
        if not is_permutation(fed.transpose, shape(value)):
            raise ContractError(
                f"transpose {list(fed.transpose)} does not fit the shape {shape(value)}; name each axis once"
            )
        return builder.op("Transpose", value, perm=list(fed.transpose)) if len(fed.transpose) > 1 else value

    def _flipped(self, value: ir.Value, key: str) -> ir.Value:
        sizes = shape(value)
        if len(sizes) < 3 or 3 not in (sizes[0], sizes[-1]):
            raise ContractError(
                f"{_describe_leaf(key)}, of shape {sizes}, has no RGB channels; unset flip_channels"
            )
        axis = len(sizes) - 1 if sizes[-1] == 3 else 0
        return self.builder.op("Gather", value, np.array([2, 1, 0]), axis=axis)

    def _present(self, name: str, value: ir.Value, frames: Array) -> ir.Value:
        """1 for each number of a stack, but 0 in the frames that pad it.

        Those are all zeros. An observation can be so too, so a state notes which of the last few were.
        """
        builder, older = self.builder, len(frames) - 1
        sizes = builder.op("Abs", builder.take(builder.floating(value), frames))
        largest = builder.op("ReduceMax", sizes, np.array([1], np.int64), keepdims=0)
        blank = builder.cast(builder.op("Equal", largest, 0), np.float32)
        observed = self.states.add(key := f"{name}.zero_frames", np.float32, (older,))
        with_newest = builder.join([observed, builder.take(blank, [older])], np.float32)
        self.states.follow(key, builder.take(with_newest, np.arange(older) + 1))
        present = builder.op("Max", builder.affine(blank, -1, 1), with_newest)
        owners = np.full(size(value), older)  # what the statistics do not cover is always present
        owners[frames] = np.arange(len(frames))[:, None]
        return builder.take(builder.cast(present, np.float64), owners)

    def _normalized(
        self, name: str, value: ir.Value, table: Array, present: ir.Value | None = None
    ) -> ir.Value:
        """In float64, as trainers do: a tiny deviation would magnify the rounding of the mean."""
        builder, (mean, deviation, clip, leeway) = self.builder, table
        value = builder.affine(builder.cast(value, np.float64), 1, -mean)
        value = value if present is None else builder.op("Mul", value, present)
        if (still := np.flatnonzero(np.isfinite(leeway))).size:
            self.builder.watch(
                builder.take(value, still),
                leeway[still],
                f"input {name!r} never varied in training, according to {self.normalization}, but now does",
                "normalising blows those entries up, so use the env version and arguments of training",
                entries=still,
                fatal=False,
            )
        value = builder.op("Div", value, builder.numbers(deviation, value))
        return builder.clip(value, -clip, clip) if np.isfinite(clip).any() else value
