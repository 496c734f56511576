"""The changes that `diagnose` can try, without playing any."""

import itertools
import math
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from gymnasium.spaces import Box

from policyrunner.agents.agent import Agent
from policyrunner.agents.contract import Input, action_key
from policyrunner.agents.contract.draft import Offer
from policyrunner.agents.normalization.files import statistics_beside
from policyrunner.agents.spaces import leaves, shape_of
from policyrunner.policies.readers.facts import COMMON_ACTIVATIONS

Cause = Literal[
    "normalization",
    "decoding",
    "pixels",
    "sampling",
    "output",
    "input",
    "network",
    "joint order",
    "history layout",
    "scales",
    "phase",
    "pose",
    "terms",
]

ROBOT_CAUSES = ("joint order", "history layout", "scales", "phase", "pose", "terms")

_CAUSE_OF_SETTING: dict[str, Cause] = {
    "joints.model": "joint order",
    "robot.history_layout": "history layout",
    "robot.keyframe": "pose",
    "robot.action_offset": "pose",
    "robot.terms": "terms",
    "terms.joint_pos.absolute": "pose",
    "terms.phase.period": "phase",
    "terms.phase.cosine_first": "phase",
    "terms.phase.standing": "phase",
}
_DECODINGS = {"clip": "clip {} to its bounds", "rescale": "rescale {} from ±1", "tanh": "squash {} with tanh"}
_SCALES = {1.0: "leave {} unscaled", 1 / 255: "divide {} by 255", 255.0: "multiply {} by 255"}


@dataclass(frozen=True, eq=False)
class Hypothesis:
    """A change to try: contract `settings` to add, or other `options` of `evaluate` to replace."""

    cause: Cause
    name: str
    advice: str  # what to do on the command line if it helps
    settings: tuple[str, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)

    def followed_by(self, other: "Hypothesis") -> "Hypothesis":
        """The settings of both."""
        name = f"{self.name}, and {other.name.removeprefix('assume ')}"
        return setting_hypothesis(self.cause, name, *self.settings, *other.settings)


def hypotheses(agent: Agent) -> Iterator[Hypothesis]:
    """Doubts about what inference took from others or could not see. It refuses those that do not fit."""
    yield from _statistics(agent)
    yield from _activations(agent)
    if agent.contract.robot.terms is not None:  # its network sees no leaf of the env, and acts on none
        return
    yield from _decodings(agent)
    for name, fed in agent.contract.inputs.items():
        if fed.role == "observation":
            yield from _pixels(agent, name, fed)
    if agent.deterministic:
        yield Hypothesis("sampling", "sample actions", "add --stochastic", options={"deterministic": False})
    else:
        yield Hypothesis("sampling", "take the mode", "drop --stochastic", options={"deterministic": True})
    yield from _outputs(agent)


def setting_hypothesis(cause: Cause, name: str, *settings: str) -> Hypothesis:
    """A change that settings of the contract make."""
    return Hypothesis(cause, name, "add" + "".join(f" --set {shlex.quote(s)}" for s in settings), settings)


def offered(offer: Offer) -> Hypothesis:
    fields = {setting.partition("=")[0].rpartition(".")[2] for setting in offer.settings}
    if offer.part.startswith("network"):
        return setting_hypothesis("network", f"assume that {offer.words}", *offer.settings)
    if cause := _CAUSE_OF_SETTING.get(offer.settings[0].partition("=")[0]):
        return setting_hypothesis(cause, f"assume that {offer.words}", *offer.settings)
    if offer.part.startswith("action"):
        cause = "output" if fields <= {"output", "further_outputs"} else "decoding"
    else:
        cause = "pixels" if fields <= {"scale", "transpose"} else "input"
    return setting_hypothesis(cause, f"assume for {offer.part} that {offer.words}", *offer.settings)


def _statistics(agent: Agent) -> Iterator[Hypothesis]:
    if agent.normalization is not None:
        yield Hypothesis("normalization", "do not normalise", "drop --normalize", options={"normalize": None})
    for file in statistics_beside(agent.policy.path) if agent.policy.path else ():
        advice = f"use --normalize {shlex.quote(str(file))}"
        yield Hypothesis("normalization", f"normalise with {file.name}", advice, options={"normalize": file})


def _activations(agent: Agent) -> Iterator[Hypothesis]:
    if isinstance(agent.contract.network.activation, str):
        for name in COMMON_ACTIVATIONS:
            yield setting_hypothesis("network", f"use the activation {name}", f"network.activation={name}")


def _action_leaves(agent: Agent) -> Iterator[tuple[str, str, str]]:
    """Each leaf's key, its name in a sentence, and the start of its settings."""
    for key in agent.contract.action:
        yield key, f"action {key!r}" if key else "the action", action_key(key)


def _decodings(agent: Agent) -> Iterator[Hypothesis]:
    spaces = leaves(agent.action_space)
    for key, label, prefix in _action_leaves(agent):
        if not isinstance(box := spaces[key], Box):
            continue
        alike = {agent.contract.action[key].decode}
        if (box.low == -1).all() and (box.high == 1).all():
            alike.add("clip" if "rescale" in alike else "rescale")
        for decode, name in _DECODINGS.items():
            if decode not in alike:
                yield setting_hypothesis("decoding", name.format(label), f"{prefix}.decode={decode}")


def _outputs(agent: Agent) -> Iterator[Hypothesis]:
    memories = {fed.output for fed in agent.contract.inputs.values()}
    for key, label, prefix in _action_leaves(agent):
        for output in agent.policy.outputs:
            if output.name not in {*memories, agent.contract.action[key].output}:
                name = f"read {label} from output {output.name!r}"
                yield setting_hypothesis("output", name, f"{prefix}.output={output.name}")


def _pixels(agent: Agent, name: str, fed: Input) -> Iterator[Hypothesis]:
    known = leaves(agent.observation_space)
    image, *others = (known[key] for key in (known if fed.keys is None else fed.keys))
    shape, label, prefix = shape_of(image), f"input {name!r}", f"inputs.{name}"
    if others or not isinstance(image, Box) or (len(shape) < 3 and image.dtype != "uint8"):
        return
    for scale, text in _SCALES.items():
        if not math.isclose(scale, fed.scale or 1, rel_tol=1e-6) and scale * image.high.max() <= 255:
            yield setting_hypothesis("pixels", text.format(label), f"{prefix}.scale={scale!r}")
    if len(shape) != 3:
        return
    if 3 in (shape[0], shape[-1]):
        flip = f"{prefix}.flip_channels={str(not fed.flip_channels).lower()}"
        yield setting_hypothesis("pixels", f"swap red and blue in {label}", flip)
    current = fed.transpose or (0, 1, 2)
    for axes in itertools.permutations(range(3)):  # a square image fits with its sides swapped
        if axes != current and [shape[axis] for axis in axes] == [shape[axis] for axis in current]:
            text = f"order the axes of {label} as {axes}"
            yield setting_hypothesis("pixels", text, f"{prefix}.transpose={list(axes)}")
