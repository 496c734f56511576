"""Everything between an observation and an action, written as one graph for one agent."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from policyrunner.agents.contract import Contract, Input, fixed_shapes
from policyrunner.agents.decision.actions import Decoded, decode
from policyrunner.agents.decision.builder import DecisionBuilder, Watch, shape, size
from policyrunner.agents.decision.inputs import STATE_ROLES, Observations, States
from policyrunner.agents.decision.robots import Controller
from policyrunner.agents.errors import ContractError, MismatchError
from policyrunner.agents.normalization import Normalization
from policyrunner.agents.robots.terms import network_side
from policyrunner.agents.spaces import branches, leaf_name, leaves, mask_size
from policyrunner.policies.analysis.flow import upstream
from policyrunner.policies.analysis.memory import frozen_states
from policyrunner.policies.graphs import dtype_of, spec_of
from policyrunner.policies.graphs.model import Model, NoiseKind
from policyrunner.policies.policy import Policy
from policyrunner.tensors import TensorSpec
from policyrunner.tensors.errors import UsageError, did_you_mean


@dataclass(frozen=True)
class Decision:
    """A graph from one agent's observation to its action, and what its inputs and outputs are for.

    It takes `obs` (or `obs.KEY`), `mask`, `state_in.N` and `noise.N`. It gives `action` (or `action.KEY`) and
    `state_out.N`, then the model's outputs that are kept, and then, if it is watched, `unclipped` (or
    `unclipped.KEY`) and `status`.
    """

    model: Model
    observations: dict[str, str]  # the input of each leaf that is used
    actions: dict[str, str]  # the output of each leaf
    states: tuple[TensorSpec, ...]  # state N, under the name of the model's input that it serves, if any
    noise: dict[str, NoiseKind]
    unclipped: dict[str, str]  # the output of each leaf that can be clipped
    watches: tuple[Watch, ...]
    kept: dict[str, str]  # the output for each of the model's that was asked for
    passed: tuple[TensorSpec, ...]  # the model's inputs that only those read, and that nothing here feeds
    dropped: tuple[str, ...]  # the model's outputs that it has no use for


def takes_mask(contract: Contract) -> bool:
    """Whether masks apply: the action has discrete parts, and masks are not switched off."""
    space = contract.action_space
    return space is not None and mask_size(space) > 0 and contract.mask.use is not False


def build_decision(
    policy: Policy,
    contract: Contract,
    normalization: Normalization | None,
    *,
    deterministic: bool,
    masked: bool = False,
    watched: bool = True,
    keep: Sequence[str] = (),
) -> Decision:
    """The decision graph of an inferred contract, or a `MismatchError` with all that stands in its way.

    Only a `masked` graph has the input `mask`, so that agents without masks pay nothing for them.
    """
    return _DecisionWriter(policy, contract, normalization, deterministic, keep).write(masked, watched)


def _apart(name: str) -> str:
    """A name of the model's, changed only if it could be one of ours."""
    ours = ("obs", "mask", "state_in", "noise", "action", "state_out", "unclipped", "status")
    return f"model.{name}" if name.partition(".")[0] in ours else name


class _DecisionWriter:
    """Carries out a contract: feeds the model's inputs, decodes its outputs and adds the status."""

    def __init__(
        self,
        policy: Policy,
        contract: Contract,
        normalization: Normalization | None,
        deterministic: bool,
        keep: Sequence[str],
    ) -> None:
        whole, contract = contract, network_side(contract)
        assert whole.observation_space is not None
        assert contract.observation_space is not None
        assert contract.action_space is not None
        self.name = policy.name
        self.model = policy.one_row(fixed_shapes(contract))
        self.contract = contract
        self.leaves = leaves(contract.action_space)
        self.builder = DecisionBuilder(self.model, contract, deterministic)
        self.states = States(self.builder, self.leaves)
        self.observations = Observations(self.states, contract.observation_space, normalization)
        self.problems: list[str] = []
        self.sensors, self.controller = self.observations, None
        if whole.robot.terms is not None:
            self.sensors = Observations(self.states, whole.observation_space, None)
            self.controller = Controller(self.sensors, whole)
            self.observations.inputs[""] = self.controller.observation()
        self.keep = keep
        self.passed: list[ir.Value] = []
        self.ends = {spec.name: spec for spec in (*policy.inputs, *policy.outputs)} if keep else {}
        for name in keep:
            if name not in self.builder.model_outputs:
                hint = did_you_mean(name, self.builder.model_outputs)
                raise UsageError(f"{self.name} has no output {name!r} to keep; {hint}")
            if (own := _apart(name)) != name and own in keep:
                raise UsageError(f"{self.name}: {name!r} would be kept as {own!r} too; keep one of the two")

    def write(self, masked: bool, watched: bool) -> Decision:
        self._lift_states()
        needed, used = self._needed(), self._used(self.keep)
        nodes = [node for node in self.model.graph if not needed.isdisjoint(node.outputs)]
        allowed = self._feed_inputs(needed, self._needed(self.keep), masked)
        self.builder.watch_hidden(nodes)
        decoded = self._decode(allowed)
        if self.controller:
            decoded = {"": self.controller.targets(decoded[""])}
        actions = {key: leaf_name("action", key) for key in decoded}
        outputs = {actions[key]: leaf.action for key, leaf in decoded.items()} | self._next_states(decoded)
        kept = {name: _apart(name) for name in self.keep}
        for name, own in kept.items():
            value = self.builder.model_outputs[name]
            outputs[own] = self.builder.reshape(value, self._row_shape(name, value))
        flags = {key: leaf.unclipped for key, leaf in decoded.items() if watched and leaf.unclipped}
        outputs |= {leaf_name("unclipped", key): value for key, value in flags.items()}
        if watched and (status := self.builder.status()):
            outputs["status"] = status
        self.builder.finish(outputs)
        states = {name: spec_of(state) for name, state in self.states.inputs.items()}
        return Decision(
            model=Model(self.model.ir, []),
            observations={key: str(value.name) for key, value in self.sensors.inputs.items()},
            actions=actions,
            states=tuple(TensorSpec(name, spec.dtype, spec.shape) for name, spec in states.items()),
            noise={str(value.name): kind for value, kind in self.builder.noise.items()},
            unclipped={key: leaf_name("unclipped", key) for key in flags},
            watches=tuple(self.builder.watches),
            kept=kept,
            passed=tuple(map(spec_of, self.passed)),
            dropped=tuple(name for name in self.builder.model_outputs if name not in used),
        )

    def _row_shape(self, name: str, value: ir.Value) -> tuple[int, ...]:
        """The shape of one of the model's own tensors, without its batch axis."""
        spec, sizes = self.ends.get(name), shape(value)
        if spec is None or spec.batch_axis is None:
            return sizes
        if len(sizes) != len(spec.shape):  # a Squeeze without axes takes the batch axis from a lone row
            sizes = spec.at(1) if spec.is_sized else (*sizes[: spec.batch_axis], 1, *sizes[spec.batch_axis :])
        return tuple(size for axis, size in enumerate(sizes) if axis != spec.batch_axis)

    @contextlib.contextmanager
    def _part(self, key: str) -> Iterator[None]:
        """Note a part's problem and go on, so that the user learns of the other parts' too."""
        try:
            yield
        except ContractError as error:
            self.problems.append(f"{key}: {error}")

    def _raise_problems(self) -> None:
        if self.problems:
            raise MismatchError(self.name, self.problems)

    def _lift_states(self) -> None:
        """Carry the constant states of the recurrent nodes that lie between an input and the action."""
        inputs = self.contract.inputs.items()
        carried = {
            name: fed.hidden_state for name, fed in inputs if fed.hidden_state not in (None, "constant")
        }
        needed = self._needed(self.keep) if carried else set()
        for frozen in frozen_states(self.model.graph) if carried else ():
            ways = [carried[name] for name in frozen.inputs if name in carried]
            if ways and frozen.starts and not needed.isdisjoint(frozen.node.outputs):
                self.states.lift(frozen, ways[0] == "carried_from_constant")

    def _used(self, keep: Sequence[str] = ()) -> set[str | None]:
        """The outputs that the action needs, now or as memory. A critic's memory, say, is not carried."""
        builder, inputs, parts = self.builder, self.contract.inputs.items(), self.contract.action.values()
        names: set[str | None] = {
            *keep,
            *(name for how in parts for name in how.reads(builder.deterministic)),
        }
        while True:
            needed = self._upstream(names)
            carried = {fed.output for name, fed in inputs if builder.model_inputs[name] in needed}
            if carried <= names:
                return names
            names |= carried

    def _upstream(self, outputs: set[str | None]) -> set[ir.Value]:
        return upstream(value for name, value in self.builder.model_outputs.items() if name in outputs)

    def _needed(self, keep: Sequence[str] = ()) -> set[ir.Value]:
        return self._upstream(self._used(keep))

    def _feed_inputs(self, for_action: set[ir.Value], needed: set[ir.Value], masked: bool) -> ir.Value | None:
        """Compute every input of the model from new ones, and return the mask."""
        builder, allowed = self.builder, None
        noise = {source.name: source for source in self.model.noise}
        roles = {name: self.contract.inputs.get(name, Input()).role for name in builder.model_inputs}
        for name in [name for name, role in roles.items() if role == "observation"]:
            with self._part(f"inputs.{name}"):
                self._feed(name, self.observations.prepare(name))
        if "observation" not in roles.values():
            self.problems.append(
                "no input is fed the observation; set inputs.TENSOR.role=observation for one"
            )
        with self._part("mask"):
            allowed = self._mask(masked)
        for name in [name for name, role in roles.items() if role != "observation"]:
            target = builder.model_inputs[name]
            with self._part(f"inputs.{name}"):
                if target not in needed:
                    value = self._filled(target, 0)
                elif target not in for_action and (name in noise or roles[name] == "noise"):
                    # A draw for a kept output would shift the action's own noise.
                    value = self._filled(target, noise[name].neutral if name in noise else 0)
                elif name in noise:
                    value = self._noise(target, noise[name].kind, noise[name].neutral)
                elif target not in for_action and self.contract.inputs[name] == Input(role="constant"):
                    value = builder.input(_apart(name), dtype_of(target), self._row_shape(name, target))
                    self.passed.append(value)
                else:
                    value = self._side_input(name, allowed)
                self._feed(name, value)
        self._raise_problems()
        return allowed

    def _feed(self, name: str, value: ir.Value) -> None:
        target = self.builder.model_inputs[name]
        assert size(value) == size(target), "inference compares the sizes"
        self.builder.feed(target, self.builder.convert(value, dtype_of(target), shape(target)))

    def _filled(self, target: ir.Value, number: float) -> ir.Value:
        return self.builder.constant(np.full(shape(target), number).astype(dtype_of(target)))

    def _noise(self, target: ir.Value, kind: NoiseKind, neutral: float) -> ir.Value:
        builder = self.builder
        return self._filled(target, neutral) if builder.deterministic else builder.draw(kind, target)

    def _side_input(self, name: str, allowed: ir.Value | None) -> ir.Value:
        builder, target, fed = self.builder, self.builder.model_inputs[name], self.contract.inputs[name]
        if fed.role in STATE_ROLES:
            return self.states.prepare(name)
        match fed.role, fed.value:
            case "noise", _:
                return self._noise(target, "normal", 0.0)
            case "mask", _ if allowed is not None:
                return builder.op("Not", allowed) if fed.invert else allowed
            case "mask", _:
                return self._filled(target, 0 if fed.invert else 1)
            case "constant", tuple(numbers) if len(numbers) != 1:
                return builder.constant(np.array(numbers))
        assert fed.role == "constant", "inference gives every input a role"
        return self._filled(target, np.sum(fed.value or 0))

    def _mask(self, masked: bool) -> ir.Value | None:
        builder, key = self.builder, self.contract.mask.key
        if not takes_mask(self.contract) or (key is None and not masked):
            return None
        sizes = [n for leaf in self.leaves.values() for n in branches(leaf)]
        given = builder.input("mask", np.bool_, (sum(sizes),)) if masked else self.observations.leaf(str(key))
        allowed = builder.join([given], np.bool_)
        membership = np.repeat(np.eye(len(sizes), dtype=np.float32), sizes, axis=0)
        counts = builder.op("MatMul", builder.convert(allowed, np.float32, (1, sum(sizes))), membership)
        cause = "the mask allows no action" if len(sizes) == 1 else "the mask allows no choice for the branch"
        remedy = "allow at least one, or skip this agent; true means allowed, so invert mlagents_envs' masks"
        self.builder.watch_range(counts, 1, sizes, cause, remedy, "mask")
        return allowed

    def _decode(self, allowed: ir.Value | None) -> dict[str, Decoded]:
        decoded, start = {}, 0
        for key, leaf in self.leaves.items():
            places = np.arange(start, start := start + sum(branches(leaf)))
            share = self.builder.take(allowed, places) if allowed and places.size else None
            with self._part(leaf_name("action", key)):
                decoded[key] = decode(self.builder, key, leaf, share)
        self._raise_problems()
        return decoded

    def _next_states(self, decoded: dict[str, Decoded]) -> dict[str, ir.Value]:
        outputs = {}
        for number, name in enumerate(self.states.inputs):
            with self._part(f"inputs.{name}"):
                outputs[f"state_out.{number}"] = self.states.following(name, decoded)
        self._raise_problems()
        return outputs
