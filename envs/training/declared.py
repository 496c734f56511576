"""What a policy declares of its env. Any file can say anything here, so it is all checked as data."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from policyrunner.agents.agent import Agent
from policyrunner.agents.contract.settings import own_contract
from policyrunner.agents.normalization.files import read_normalization
from policyrunner.agents.spaces import Space, leaves
from policyrunner.envs.errors import EnvError
from policyrunner.envs.training.retired import force_entries
from policyrunner.policies.policy import Policy
from policyrunner.policies.readers.facts import EnvFacts, Facts

Shapes: TypeAlias = dict[str, tuple[int, ...]]  # by leaf

_WORDS = re.compile(r"[\w +-]*", re.ASCII)  # with no dot, colon or slash, it names no code and no file
_OURS = ("render_mode", "disable_env_checker")  # arguments that change no episode, and are ours to choose


@dataclass(frozen=True)
class Declared:
    """All about a policy that decides how its env is made.

    Attributes:
        shapes: Of the leaves of its observations, if it declares their space.
        input_sizes: Otherwise, how many numbers each of its inputs takes.
        felt_forces: Whether its statistics show contact forces, where an old MuJoCo id had a place for them.
    """

    env: EnvFacts
    shapes: Shapes | None
    input_sizes: tuple[int, ...]
    felt_forces: bool

    def is_given_by(self, space: Space) -> bool:
        """Whether these are the policy's observations, with the axes of an image in any order."""
        shapes = _shapes(space)
        if self.shapes is None:
            sizes = [math.prod(shape) for shape in shapes.values()]
            return sum(sizes) in self.input_sizes or {*sizes} <= {*self.input_sizes}
        return all(key in shapes and sorted(shapes[key]) == sorted(own) for key, own in self.shapes.items())

    @property
    def kwargs(self) -> dict[str, Any]:
        """The env's arguments, of those that can change an episode."""
        return {key: value for key, value in self.env.kwargs.items() if key not in _OURS}

    def trusted_kwargs(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Those arguments, under the user's. Envs import or open what some of their arguments name."""
        for key, value in self.kwargs.items():
            if key not in given and not all(map(_WORDS.fullmatch, _texts([key, value]))):
                raise EnvError(
                    f"its env's argument {key!r} is {repr(value)[:200]}, which could name code or a file; "
                    "if you trust it, give it yourself with --env-kwarg KEY=VALUE (env_kwargs= in Python)"
                )
        return {**self.kwargs, **given}


def declared_by(player: object) -> Declared | None:
    """What a loaded policy or a ready agent declares; None if it names no env, or is a map of policies."""
    policy = player.policy if isinstance(player, Agent) else player
    if not isinstance(policy, Policy) or policy.facts is None or (env := policy.facts.env) is None:
        return None
    space = player.observation_space if isinstance(player, Agent) else own_contract(policy).observation_space
    rows = [spec.at(1) for spec in policy.inputs if spec.is_sized] if space is None else []
    shapes = None if space is None else _shapes(space)
    return Declared(env, shapes, tuple(map(math.prod, rows)), _felt_forces(env, policy.facts))


def _shapes(space: Space) -> Shapes:
    return {key: leaf.shape or () for key, leaf in leaves(space).items()}


def _felt_forces(env: EnvFacts, facts: Facts) -> bool:
    if not (entries := force_entries(env.id)) or any(step.name == "history" for step in env.wrappers):
        return False
    statistics = read_normalization(facts.statistics, "its statistics")
    moments = statistics.moments.get("") if statistics else None
    variances = np.ravel(moments.var if moments else facts.variances or [])[entries]
    # Two velocities move in among those entries if the observation starts with the position.
    return bool(np.count_nonzero(variances > 1e-3) > 2)


def _texts(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        if isinstance(item := pending.pop(), str):
            yield item
        elif isinstance(item, dict | list | tuple):
            pending += item.items() if isinstance(item, dict) else item
