"""Comparing a packed policy with its source, on made-up observations, before anything is written."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from gymnasium import spaces

from policyrunner.agents.acting.binding import DecisionBinding
from policyrunner.agents.acting.config import AgentConfig
from policyrunner.agents.acting.state import NoiseStreams
from policyrunner.agents.errors import MismatchError
from policyrunner.agents.spaces import Space, assemble, branches, leaves, paths, shape_of, starts
from policyrunner.tensors import Array

_STEPS = 4
_TOLERANCE = 1e-4

Run: TypeAlias = Callable[[dict[str, Array]], dict[str, Array]]  # from inputs to outputs, with a batch axis


def compare(config: AgentConfig, masked: bool, run: Run, batches: Sequence[int]) -> list[dict[str, Array]]:
    """Compare outputs and memory over a few steps; give the tensors of each decision that was compared.

    At each batch size those are one episode, with the memory that `run` itself gave.
    """
    source = DecisionBinding(config, NoiseStreams(0), masked=masked, batched=True)
    decision, space, rng = source.decision, config.observation_space, np.random.default_rng(0)
    numbers, compared = range(len(decision.states)), []
    names = [*decision.actions.values(), *(f"state_out.{n}" for n in numbers), *decision.kept.values()]
    for rows in batches:
        feeds = {spec.name: np.zeros((rows, *spec.at(1)), spec.dtype) for spec in decision.passed}
        states = [np.zeros((rows, *spec.at(1)), spec.dtype) for spec in decision.states]
        for _ in range(_STEPS):
            observed, mask = _observations(config, rng, rows), _masks(config.action_space, rng, rows)
            source.write(assemble(space, map(observed.get, paths(space))))
            if source.mask is not None:
                source.mask[...] = mask
            for target, state in zip(source.states_in, states, strict=True):
                target[...] = state
            source.run()
            feeds |= {name: observed[key] for key, name in decision.observations.items()}
            feeds |= {f"state_in.{n}": state for n, state in enumerate(states)}
            feeds |= {"mask": mask} if masked else {}
            sound, given = _sound_rows(source), run(feeds)
            wanted = [*(copy() for copy in source.actions), *source.states_out, *source.kept]
            for name, ours in zip(names, wanted, strict=True):
                _compare(config, name, ours, given[name], sound)
            compared += [
                {name: x[row].copy() for name, x in (feeds | given).items()} for row in np.flatnonzero(sound)
            ]
            for n, state in enumerate(states):
                state[sound] = given[f"state_out.{n}"][sound]
    if not compared:
        source.report(range(source.rows))
    return compared


def describe_dropped(dropped: Sequence[str]) -> list[str]:
    """A line about the source's outputs that a packed policy does not give, if there are any."""
    names = ", ".join(map(repr, dropped))
    line = f"Dropped, as the action does not need them: {names}. To keep one, add --keep OUTPUT."
    return [line] if dropped else []


def _sound_rows(source: DecisionBinding) -> Array:
    """The rows that the source has an action for: a made-up observation may well give NaN."""
    sound = np.ones(source.rows, np.bool_)
    for watch in source.decision.watches:
        sound &= source.status[:, watch.columns].all(axis=1) | (not watch.fatal)
    return sound


def _compare(config: AgentConfig, name: str, ours: Array, theirs: Array, sound: Array) -> None:
    tolerance = _TOLERANCE if ours.dtype.kind == "f" else 0
    if ours.shape != theirs.shape or not np.allclose(theirs[sound], ours[sound], tolerance, tolerance, True):
        problem = f"the packed model's {name!r} differs from the source's at batch {len(ours)}"
        problem += "; nothing was written, so run `policyrunner verify`"
        raise MismatchError(config.policy.name, [problem])


def _observations(config: AgentConfig, rng: np.random.Generator, rows: int) -> dict[str, Array]:
    known = leaves(config.observation_space)
    observed = {key: _sample(leaf, rng, rows).astype(leaf.dtype) for key, leaf in known.items()}
    if (key := config.contract.mask.key) is not None and key in observed:
        observed[key] = np.ones_like(observed[key])
    return observed


def _sample(leaf: Space, rng: np.random.Generator, rows: int) -> Array:
    shape = (rows, *shape_of(leaf))
    if not isinstance(leaf, spaces.Box):
        return (starts(leaf) + rng.integers(branches(leaf), size=(rows, len(starts(leaf))))).reshape(shape)
    low, high = leaf.low.astype(np.float64), leaf.high.astype(np.float64)
    # Bounds such as ±1e38 stand for none, and `Box.sample` would take them at their word.
    narrow = np.maximum(np.abs(low), np.abs(high)) < 1e4
    even = rng.uniform(np.where(narrow, low, 0), np.where(narrow, high, 0), shape)
    return np.where(narrow, even, np.clip(rng.standard_normal(shape), low, high))


def _masks(action_space: Space, rng: np.random.Generator, rows: int) -> Array:
    draws = [rng.random((rows, n)) for leaf in leaves(action_space).values() for n in branches(leaf)]
    allowed = [draw >= draw.mean(1, keepdims=True) for draw in draws]
    return np.concatenate([np.empty((rows, 0), np.bool_), *allowed], axis=1)
