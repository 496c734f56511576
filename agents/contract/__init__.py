"""The contract: how a model is fed, and how its outputs become an action.

Every setting has a dotted key, the same in TOML, in a mapping and on the command line:

    inputs.TENSOR.FIELD     action.FIELD, or action.LEAF.FIELD for a Dict or Tuple space
    mask.FIELD              joints.FIELD              network.FIELD
    robot.FIELD             terms.TERM.FIELD          observation_space       action_space

A field that is None is not set. What a user overrides is a `Contract` with few fields set, and inference
sets the rest. A complete contract has both spaces, a `role` for each input of the model, and an `output`
and a `decode` for each leaf of the action space; there, a field left None means "nothing of the kind".

Shapes and axes are those of the model for one agent: the file's own, at batch 1. Leaves are keyed as in
`spaces.leaves`, where "" is a space that has no Dict or Tuple around it.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
import tomli_w
from msgspec import Struct, field, structs

from policyrunner.agents.contract.numbers import Bound, Chance, Index, Number, Size
from policyrunner.agents.contract.robot import Robot, Term
from policyrunner.agents.spaces import Space, leaf_name, space_to_text
from policyrunner.policies.readers.facts import CONTRACT_KEY, Network
from policyrunner.tensors import Array

VERSION = 2  # the newest; a contract is written as the oldest version that can hold it
METADATA_KEY = CONTRACT_KEY  # where a model carries its own contract, as the text of `to_toml`
SPACES = ("observation_space", "action_space")

Level: TypeAlias = Literal["known", "assumed", "ambiguous"]
Role: TypeAlias = Literal[
    "observation", "mask", "noise", "constant", "memory", "previous_action", "first_step", "step"
]
Decode: TypeAlias = Literal["as_is", "clip", "rescale", "tanh", "beta", "argmax", "threshold"]
Scores: TypeAlias = Literal["logits", "probabilities", "log_probabilities", "values"]
Padding: TypeAlias = Literal["leading", "trailing", "none"]
HiddenState: TypeAlias = Literal["constant", "carried", "carried_from_constant"]


class Reason(Struct, frozen=True):
    """Why a part of a contract is as it is."""

    level: Level
    text: str


class Input(Struct, kw_only=True, omit_defaults=True, repr_omit_defaults=True):
    """What one input of the model is fed. It ends up cast to the input's type and reshaped to its shape.

    By `role`:

    - observation: the leaves in `keys`. Each is one-hot encoded (if `one_hot` and it is a Discrete or a
      MultiDiscrete; else such a leaf is fed as it comes), has its channels reversed (`flip_channels`) and
      is transposed (`transpose`). Several are then flattened and joined in the order of `keys`. Joints are
      reordered (`joints_at`), statistics applied (if there are any, unless `normalize` is false), and last
      comes the factor `scale`.
    - mask: the action mask (`spaces.mask_size` entries), with 1 for allowed, or 0 if `invert`.
    - noise: standard normal noise, or zeros in deterministic mode.
    - constant: `value` (default 0), one number for all entries or a flat list.
    - memory: zeros at an episode's start, then what `output` gave at the step before.
    - previous_action: zeros, then the last action's leaves in `keys` (default all), joined: indices from 0
      (one-hot if `one_hot`), and for a Box the model's own numbers, ahead of clipping or rescaling.
    - first_step: 1 at an episode's first step and 0 later, or the reverse if `invert`.
    - step: `value` (default 0) plus `scale` (default 1) times the number of steps taken in the episode.

    With a `window`, a memory or previous_action input holds that many past steps, oldest first.

    Where statistics describe one frame of a stack, each frame is normalised. `stack_terms` is the layout, and
    `stack_padding` the end at which frames of zeros stand for the time before the episode, and stay zeros.

    `hidden_state` concerns the recurrent nodes that an observation reaches, if they start each call from a
    constant. It is left so, or carried from step to step, from zeros or from that constant.
    """

    role: Role | None = None
    shape: tuple[Size, ...] | None = None  # in full, at batch 1; needed only where the file leaves sizes open
    keys: tuple[str, ...] | None = None  # for an observation, None means every leaf of the space
    one_hot: bool | None = None
    from_zero: bool | None = None  # indices are fed less their space's `start`
    flip_channels: bool | None = None  # RGB to BGR: the leaf's last axis if that is 3 long, else its first
    transpose: tuple[Index, ...] | None = None  # the leaf's axes, as in numpy: (2, 0, 1) turns HWC into CHW
    joints_at: tuple[Index, ...] | None = None  # where each run of one number per joint starts
    normalize: bool | None = None
    scale: Number | None = None
    invert: bool | None = None
    value: Number | tuple[Number, ...] | None = None
    output: str | None = None
    window: Size | None = None
    stack_terms: tuple[Size, ...] | None = None  # the runs of a frame whose histories each lie together
    stack_padding: Padding | None = None
    hidden_state: HiddenState | None = None


class Action(Struct, kw_only=True, omit_defaults=True, repr_omit_defaults=True):
    """How one leaf of the action space is read from `output`, starting at `offset`.

    The output is first given the shape `reshape`, transposed, and flattened. The leaf and `decode` fix how
    many numbers are read. For a Box, one per entry:

    - as_is: unchanged. Use it only where they cannot leave the bounds.
    - clip: clipped to the bounds.
    - rescale: clipped to `range` (default -1 to 1), which is then mapped onto the bounds.
    - tanh: squashed, then mapped onto the bounds.
    - beta: the alphas of Beta distributions, whose means (or samples) are mapped from 0 to 1 onto the bounds.

    They are sampled ahead of that where `log_std` or `std` names an output. That, like `beta`, may be
    `output` itself, where it follows the leaf's own numbers by default.

    For a discrete leaf (the space's `start` is added to each):

    - as_is: an index per branch, of any type; `includes_start` says that the model has added `start` itself.
    - argmax: a score per choice, branch after branch; a MultiBinary then has two per entry. If either is set,
      the score is the mean over `quantile_axis`, or the expected place along `atom_axis`.
    - threshold: one score per branch of two choices; the second is taken if it is the likelier one.

    With `ravel`, all branches are one, whose choices are their combinations.

    `scores` matters for thresholds, atoms and sampling: values (Q-values), and scores of unknown kind, cannot
    be sampled, except by `explore`. An output that the graph itself samples needs none of this: its noise is
    drawn in stochastic mode and neutral otherwise.
    """

    output: str | None = None
    further_outputs: tuple[str, ...] | None = None  # their numbers follow `output`'s, as with one per branch
    offset: Index | None = None
    decode: Decode | None = None
    scores: Scores | None = None
    quantile_axis: Index | None = None
    includes_start: bool | None = None
    range: tuple[Bound, Bound] | None = None
    log_std: str | None = None
    log_std_offset: Index | None = None
    joints_at: tuple[Index, ...] | None = None  # (0,) where the leaf has one number per joint
    reshape: tuple[Size, ...] | None = None
    transpose: tuple[Index, ...] | None = None
    atom_axis: Index | None = None
    ravel: Literal["C", "F"] | None = None  # as in numpy: the last branch counts fastest, or the first
    invert: bool | None = None  # a threshold's score is that of the first choice; an argmax takes the lowest
    std: str | None = None
    std_offset: Index | None = None
    beta: str | None = None
    beta_offset: Index | None = None
    softplus: Number | None = None  # stds, or alphas and betas, are this plus the softplus of what is read
    variance: bool | None = None  # `std` holds variances, or `log_std` their logarithms
    noise_inside: bool | None = None  # the noise is added ahead of the Tanh or Sigmoid that ends `output`
    explore: Chance | None = None  # an argmax samples epsilon-greedily, with this chance of a random choice

    def outputs(self) -> list[str]:
        """The outputs that hold the leaf's numbers, in order."""
        return [] if self.output is None else [self.output, *(self.further_outputs or ())]

    def second(self) -> tuple[str, str, int | None] | None:
        """The setting that names the distribution's second parameter, with its output and its offset."""
        if self.decode == "beta" and self.output is not None:
            return "beta", self.beta or self.output, self.beta_offset
        if self.std is not None:
            return "std", self.std, self.std_offset
        return None if self.log_std is None else ("log_std", self.log_std, self.log_std_offset)

    def reads(self, deterministic: bool) -> list[str]:
        """All the outputs that the leaf is computed from in one mode."""
        second = self.second()
        return self.outputs() + ([second[1]] if second and (second[0] == "beta" or not deterministic) else [])

    def places(self, shape: Sequence[int]) -> Array | None:
        """The flat places of an output's entries, reshaped and transposed; None if they cannot be."""
        sizes = shape if self.reshape is None else self.reshape
        axes = range(len(sizes)) if self.transpose is None else self.transpose
        if math.prod(sizes) != math.prod(shape) or not is_permutation(axes, sizes) or len(sizes) > 32:
            return None
        return np.arange(math.prod(shape)).reshape(sizes).transpose(axes)


class Mask(Struct, kw_only=True, omit_defaults=True):
    """Where action masks come from: the caller, or else the observation's leaf `key`.

    Unless `use` is false, any discrete action takes a mask. It goes to the inputs with the role "mask", if
    any, and is always enforced at the argmax as well, be that in the model or after it.
    """

    use: bool | None = None
    key: str | None = None


class Joints(Struct, kw_only=True, omit_defaults=True):
    """The joints' names in each side's order. With both set, whatever has `joints_at` is reordered."""

    model: tuple[str, ...] | None = None
    env: tuple[str, ...] | None = None


Part: TypeAlias = Input | Action | Mask | Joints | Network | Robot | Term

# What version 2 added: in each part, the fields behind this one; and some values of older fields.
_LAST_OF_1 = {Input: "window", Action: "joints_at", Mask: "key", Joints: "env"}
_VALUES_OF_2 = {"decode": "beta", "scores": "log_probabilities"}


class Contract(Struct, kw_only=True, omit_defaults=True):
    """How a model is driven. `pr.check` shows one, and `Agent(contract=...)` overrides what it names.

    `reasons` is keyed by a part ("inputs.obs", "action", "action.arm", "mask", "action_space") or by one
    of its settings ("action.decode").

    >>> Contract(action={"": Action(decode="rescale")}).settings()
    {'action.decode': 'rescale'}
    """

    observation_space: Space | None = None
    action_space: Space | None = None
    inputs: dict[str, Input] = {}
    action: dict[str, Action] = {}
    mask: Mask = field(default_factory=Mask)
    joints: Joints = field(default_factory=Joints)
    network: Network = field(default_factory=Network)
    reasons: dict[str, Reason] = {}
    robot: Robot = field(default_factory=Robot)
    terms: dict[str, Term] = {}

    def __repr__(self) -> str:
        roles = {name: fed.role for name, fed in self.inputs.items()}
        return f"<Contract: inputs {roles}, action {[part.decode for part in self.action.values()]}>"

    def parts(self) -> Iterator[tuple[tuple[str, ...], Part]]:
        """Each part with the path of its table, such as ("inputs", "obs") or ("action",)."""
        yield from ((("inputs", name), part) for name, part in self.inputs.items())
        yield from ((("action", key) if key else ("action",), part) for key, part in self.action.items())
        yield ("mask",), self.mask
        yield ("joints",), self.joints
        yield ("network",), self.network
        yield ("robot",), self.robot
        yield from ((("terms", name), part) for name, part in self.terms.items())

    def spaces(self) -> dict[str, str]:
        """The spaces that are set, as text."""
        both = {"observation_space": self.observation_space, "action_space": self.action_space}
        return {key: space_to_text(space) for key, space in both.items() if space is not None}

    def settings(self) -> dict[str, Any]:
        """Everything that is set, by dotted key."""
        found: dict[str, Any] = self.spaces()
        for path, part in self.parts():
            found |= {".".join((*path, name)): value for name, value in _set(part).items()}
        return found

    def _version(self) -> int:
        return max(_since(part, *found) for _, part in self.parts() for found in structs.asdict(part).items())

    def overridden(self, other: "Contract") -> "Contract":
        """A new contract in which whatever `other` sets replaces ours."""
        return Contract(
            observation_space=_either(other.observation_space, self.observation_space),
            action_space=_either(other.action_space, self.action_space),
            inputs=_merge(self.inputs, other.inputs),
            action=_merge(self.action, other.action),
            mask=structs.replace(self.mask, **_set(other.mask)),
            joints=structs.replace(self.joints, **_set(other.joints)),
            network=structs.replace(self.network, **_set(other.network)),
            reasons=self.reasons | other.reasons,
            robot=structs.replace(self.robot, **_set(other.robot)),
            terms=_merge(self.terms, other.terms),
        )

    def to_dict(self) -> dict[str, Any]:
        """Plain data, laid out as the TOML is, with the reasons. `Agent(contract=...)` takes it back."""
        data: dict[str, Any] = {"version": self._version(), **self.spaces()}
        for path, part in self.parts():
            if fields := _set(part):
                table = data
                for name in path:
                    table = table.setdefault(name, {})
                table.update({name: _plain(value) for name, value in fields.items()})
        return data | {"reasons": {key: structs.asdict(reason) for key, reason in self.reasons.items()}}

    def to_toml(self) -> str:
        """The text of a contract file, with the reasons as comments."""
        text = f"version = {self._version()}\n"
        for key, space in self.spaces().items():
            text += self._comment(key) + _line(key, space)
        for path, part in self.parts():
            key, fields = ".".join(path), _set(part)
            blanks = self._blanks(key, part)
            if fields or blanks:
                text += f"\n{self._comment(key)}[{'.'.join(map(_quoted, path))}]\n"
                text += "".join(self._comment(f"{key}.{name}") + _line(name, v) for name, v in fields.items())
                text += "".join(f"{self._comment(f'{key}.{name}')}# {name} =\n" for name in blanks)
        return text

    def _blanks(self, key: str, part: Part) -> list[str]:
        """The fields of a part that only the user can fill in."""
        reasons = {name: self.reasons.get(f"{key}.{name}") for name in part.__struct_fields__}
        asked = [name for name, reason in reasons.items() if reason and reason.level == "ambiguous"]
        return [name for name in asked if getattr(part, name) is None]

    def _comment(self, key: str) -> str:
        if (reason := self.reasons.get(key)) is None:
            return ""
        return f"# {reason.level}: {''.join(c if c.isprintable() else ' ' for c in reason.text)}\n"


def action_key(leaf: str) -> str:
    """The part of the contract for a leaf of the action space."""
    return leaf_name("action", leaf)


def fixed_shapes(contract: Contract) -> dict[str, tuple[int, ...]]:
    """The shapes that a contract gives to inputs, as `Policy.one_row` takes them."""
    return {name: fed.shape for name, fed in contract.inputs.items() if fed.shape is not None}


def is_permutation(transpose: Sequence[int], shape: Sequence[int]) -> bool:
    """Whether an input's `transpose` names each axis of a shape once."""
    return sorted(transpose) == list(range(len(shape)))


def _set(part: Part) -> dict[str, Any]:
    return {name: value for name, value in structs.asdict(part).items() if value is not None}


def _since(part: Part, name: str, value: Any) -> int:
    """The first version that can hold a setting."""
    if value is None:
        return 1
    if isinstance(part, Network | Robot | Term):
        return 2
    place = part.__struct_fields__.index
    is_new = place(name) > place(_LAST_OF_1[type(part)]) or _VALUES_OF_2.get(name) == value
    return 2 if is_new or (name == "range" and any(isinstance(end, tuple) for end in value)) else 1


def _plain(value: Any) -> Any:
    return list(map(_plain, value)) if isinstance(value, tuple) else value


def _either(first: Space | None, second: Space | None) -> Space | None:
    return second if first is None else first  # `or` would skip an empty Dict


def _merge(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    merged = {name: copy.copy(part) for name, part in ours.items()}
    for name, part in theirs.items():
        merged[name] = structs.replace(ours.get(name, part), **_set(part))
    return merged


def _quoted(name: str) -> str:
    return tomli_w.dumps({name: 0}).removesuffix(" = 0\n")


def _line(name: str, value: Any) -> str:
    """`name = value`, with a list on one line."""
    if not isinstance(value, tuple | list):
        return tomli_w.dumps({name: value})
    return f"{name} = [{', '.join(_line('x', item).removeprefix('x = ').rstrip() for item in value)}]\n"
