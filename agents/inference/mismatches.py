"""What to say when an observation does not fit an input: both shapes, and the likely fix."""

import math
import shlex
from collections.abc import Iterator, Sequence

import numpy as np
from gymnasium import spaces

from policyrunner.agents.contract import Input, is_permutation
from policyrunner.agents.contract.draft import Draft, setting
from policyrunner.agents.inference.fitting import fit_layout
from policyrunner.agents.inference.shapes import input_specs, long_axes, row_shape
from policyrunner.agents.spaces import Space, branches, brief, encoded_size, shape_of, size_of
from policyrunner.policies.analysis import Use

_OURS = "policyrunner.envs.wrappers"


def mismatch(draft: Draft, name: str, keys: Sequence[str]) -> str:
    """Both shapes, and the likely fix."""
    use, parts = draft.graph.inputs[name], [draft.observed[key] for key in keys]
    shape = row_shape(input_specs(draft.policy)[name], use.shape)
    takes = f"indices below {list(use.choices)}" if use.choices else f"shape {shape}"
    if list(keys) == [""]:
        has = f"the observation is {_shown(parts[0], draft.input(name))}"
    else:
        shown = (f"{key!r} {_shown(draft.observed[key], draft.input(name))}" for key in keys)
        has = f"the observation has {', '.join(shown) or 'nothing left for it'}"
    fix = (parts and _likely_fix(draft, name, keys)) or "use training's env and observation wrappers"
    return f"input {name!r} takes {takes}, but {has}; {fix}"


def _shown(leaf: Space, fed: Input) -> str:
    if isinstance(leaf, spaces.Box):
        return f"of shape {shape_of(leaf)}"
    return brief(leaf) + (f", which one_hot makes {encoded_size(leaf, True)} numbers" if fed.one_hot else "")


def _likely_fix(draft: Draft, name: str, keys: Sequence[str]) -> str | None:
    use, fed, key = draft.graph.inputs[name], draft.input(name), f"inputs.{name}"
    parts = [draft.observed[leaf] for leaf in keys]
    shape, has = shape_of(parts[0]), sum(encoded_size(leaf, True) for leaf in parts)
    if fed.transpose is not None and not is_permutation(fed.transpose, shape):
        return f"{key}.transpose must list each of its {len(shape)} axes once, from 0"
    most = max(branches(parts[0]), default=np.inf)
    if use.choices and use.size == size_of(parts[0]) and most < min(use.choices):
        return f"use the env of training, or {setting(key, one_hot=False)} if the model has rows to spare"
    if use.choices or not has:
        return None
    if fed.one_hot is not None and use.size in (has, sum(map(size_of, parts))) and branches(parts[0]):
        return f"it fits with {setting(key, one_hot=not fed.one_hot)}"
    if has == use.size and len(parts) == 1 and isinstance(parts[0], spaces.Box):
        axes = tuple(range(len(shape)))
        turned = f"{setting(key, transpose=axes[::-1])} transposes it, and " if len(axes) > 1 else ""
        return f"the sizes agree, but not the layout: {turned}{setting(key, transpose=axes)} reshapes it"
    if use.masks_at and use.size - len(use.masks_at) == has:
        return (
            f"the graph takes {len(use.masks_at)} of those values for the action mask, so give a Dict "
            "observation with the entries 'observation' and 'action_mask'"
        )
    if wrappers := list(_missing_wrappers(use, keys, parts, has)):
        return "; or ".join(wrappers)
    if len(shape) == 3 and use.is_convolved:
        return "resize, gray or stack the frames as in training (gymnasium.wrappers has one for each)"
    others = [draft.graph.inputs[other].size for other in draft.inputs_with(None, "observation")]
    if len(others) > 1 and sum(others) == has:
        return "its inputs together have that many values, so give a Dict or Tuple with an entry for each"
    return None


def _missing_wrappers(use: Use, keys: Sequence[str], parts: list[Space], has: int) -> Iterator[str]:
    """The wrappers of training that would give the observation the input's size."""
    first = _flattening() if not all(isinstance(leaf, spaces.Box) for leaf in parts) else ""
    shape = shape_of(parts[0]) if len(parts) == 1 and not first else (has,)
    timed = _time_feature(keys, parts, first)
    if use.size == has + 1:
        yield (
            "that is one value more, so it may have been trained on another version of the env, "
            f"or with a time feature: add {timed}"
        )
    if use.size > has and use.size % has == 0:
        times = use.size // has
        if stack := _frame_stack(use, shape, times, first):
            yield (
                f"that is {times} times as many values, so it may have been trained on a {times}-frame "
                f"stack: {stack}"
            )
    elif len(shape) == 1 and use.size > has + 1 > 2 and use.size % (has + 1) == 0:
        times = use.size // (has + 1)
        if stack := _frame_stack(use, (has + 1,), times, f"{timed} "):
            yield (
                f"that is {times} times one value more, so it may have been trained on {times} frames with a "
                f"time feature: {stack}"
            )


def _flattening() -> str:
    return f"{_wrapper('gymnasium.wrappers:FlattenObservation')} "


def _time_feature(keys: Sequence[str], parts: list[Space], first: str) -> str:
    key = "observation" if "observation" in keys else keys[-1]
    leaf = parts[list(keys).index(key)]
    if first or len(shape_of(leaf)) != 1 or "." in key or key.isdigit():
        return _flattening() + _wrapper(f"{_OURS}:TimeFeature")
    return _wrapper(f"{_OURS}:TimeFeature" + ("" if key in ("", "observation") else f'(key="{key}")'))


def _frame_stack(use: Use, shape: tuple[int, ...], times: int, first: str) -> str | None:
    """The stack with either padding, along the axis that gives the input's shape, if any does."""
    along = {
        "last_axis": (*shape[:-1], times * math.prod(shape[-1:])),
        "first_axis": (times * math.prod(shape[:1]), *shape[1:]),
        "new_axis": (times, *shape),
    }
    has_channels_first = len(shape) == 3 and shape[0] < min(shape[1:])
    order = ["first_axis", "last_axis"] if has_channels_first else ["last_axis", "first_axis"]
    fitting = [layout for layout in [*order, "new_axis"] if fit_layout(along[layout], use)]
    layout, last = next(iter(fitting), "new_axis"), ""
    if not fitting:
        if long_axes(use.shape) != long_axes((*shape, times)):
            return None
        last = f" {setting(f'inputs.{use.spec.name}', transpose=(*range(1, len(shape) + 1), 0))}"
    zeros, repeated = (history(times, layout, fill) for fill in ("zeros", "first"))
    if "new_axis" in fitting and len(shape) < 3:
        repeated = _wrapper(f"gymnasium.wrappers:FrameStackObservation(stack_size={times})")
    return (
        f"add {first}{zeros}{last} (it starts with zeros, as in Stable-Baselines3) "
        f"or {first}{repeated}{last} (it starts with copies of the first frame)"
    )


def history(length: int, layout: str, fill: str) -> str:
    """The option that stacks observations, oldest first."""
    arguments = f'{length}, order="oldest_first", layout="{layout}", fill="{fill}"'
    return _wrapper(f"{_OURS}:ObservationHistory({arguments})")


def _wrapper(call: str) -> str:
    return f"--wrapper {shlex.quote(call)}"
