"""The inputs that depend on earlier steps. Each becomes a state that is zero at an episode's start."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from policyrunner.agents.contract import Input
from policyrunner.agents.decision.actions import Decoded
from policyrunner.agents.decision.nodes import GraphDraft, shape, size
from policyrunner.agents.decision.status import FINITE, NAN_REMEDY, Status
from policyrunner.agents.errors import ContractError
from policyrunner.agents.spaces import INDEX_TYPES, Space, branches
from policyrunner.policies.graphs import dtype_of
from policyrunner.tensors.errors import did_you_mean

ROLES = ("memory", "previous_action", "first_step", "step")


class States:
    """A graph input for each state, and the value that follows it."""

    def __init__(self, draft: GraphDraft, status: Status, leaves: Mapping[str, Space]) -> None:
        self.draft = draft
        self.status = status
        self.leaves = leaves
        self.inputs: dict[str, ir.Value] = {}  # by the name of the model's input

    def prepare(self, name: str) -> ir.Value:
        """What one of the model's inputs is fed, but for its final type and shape."""
        draft, fed, target = self.draft, self.draft.contract.inputs[name], self.draft.model_inputs[name]
        counts = fed.role in ("first_step", "step")
        dtype = np.dtype(np.int64) if counts else dtype_of(target)
        # Without the model's batch axis, wherever that lies, or any other of length 1.
        sizes = () if counts else tuple(n for n in shape(target) if n != 1)
        state = draft.input(f"state_in.{len(self.inputs)}", dtype, sizes or (1,))
        self.inputs[name] = state
        if not counts:
            return state
        if fed.role == "first_step":
            value = draft.op("Greater" if fed.invert else "Equal", state, 0)
        elif isinstance(fed.value, tuple):
            raise ContractError("a step counter starts at one number; correct its value")
        else:
            value = draft.affine(
                draft.cast(state, np.float64), 1 if fed.scale is None else fed.scale, fed.value or 0
            )
        return draft.take(value, np.zeros(size(target)))

    def following(self, name: str, decoded: Mapping[str, Decoded]) -> ir.Value:
        """A state at the next step."""
        draft, fed, state = self.draft, self.draft.contract.inputs[name], self.inputs[name]
        if fed.role in ("first_step", "step"):
            return draft.op("Add", state, 1)
        parts = self._action(fed, decoded) if fed.role == "previous_action" else [draft.output(fed.output)]
        newest, window = draft.join(parts, dtype_of(state)), fed.window or 1
        if size(newest) * window != size(state):
            steps, rest = divmod(size(state), size(newest))
            raise ContractError(
                f"shape {shape(state)} does not hold {window} step(s) of {size(newest)} numbers; "
                + ("correct what it is fed from" if rest else f"set its window to {steps}")
            )
        if fed.role == "memory" and dtype_of(state).kind == "f":
            self.status.watch(
                newest, FINITE, f"the network's memory {fed.output!r} is NaN or infinite", NAN_REMEDY
            )
        older = [draft.take(state, np.arange(size(newest), size(state)))] if window > 1 else []
        return draft.reshape(draft.join([*older, newest], dtype_of(state)), shape(state))

    def _action(self, fed: Input, decoded: Mapping[str, Decoded]) -> list[ir.Value]:
        parts = []
        for key in fed.keys or decoded:
            if key not in decoded:
                raise ContractError(f"the action has no entry {key!r}; {did_you_mean(key, decoded)}")
            encode = fed.one_hot and isinstance(self.leaves[key], INDEX_TYPES)
            own = decoded[key].own
            parts.append(self.draft.one_hot(own, branches(self.leaves[key])) if encode else own)
        return parts
