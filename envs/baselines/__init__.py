"""Policies that are no models: "random", and any function from an observation to an action.

- `base` is what the players of both share: seeds and masks.
- `uniform` plays at random.
- `function` calls a function, and checks its actions.
- `stateless` tells whether a function can meet several episodes at once.
- `repeats` notices a function whose actions do not follow from its arguments.
"""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from policyrunner.agents.agent import Agent
from policyrunner.agents.contract.settings import ContractLike, read_overrides
from policyrunner.agents.spaces import Space
from policyrunner.envs import calls
from policyrunner.envs.baselines.base import BaselinePlayer, Seat
from policyrunner.envs.baselines.function import FunctionPlayer
from policyrunner.envs.baselines.uniform import RandomPlayer
from policyrunner.envs.errors import EnvError
from policyrunner.policies.readers.baselines import RANDOM, is_baseline
from policyrunner.policies.readers.live import is_live
from policyrunner.tensors.errors import UsageError

_LONGEST_NAME = 80


@dataclass(frozen=True, eq=False)
class Baseline:
    """A baseline that has yet to meet an env, as a `Policy` has.

    Attributes:
        function: None for random play.
        address: What a command line calls it, if it can.
    """

    function: Callable[..., Any] | None
    address: str | None
    files: ClassVar[tuple[Path, ...]] = ()

    @classmethod
    def named(cls, text: str) -> "Baseline":
        """From "random" or `module:function`."""
        if text == RANDOM:
            return cls(None, text)
        module, _, name = text.rpartition(":")
        try:
            function = calls.find(module, name)
        except EnvError as error:
            message = f"{text}: no file has this name, and as module:function it fails: {error}"
            raise UsageError(message) from error.__cause__
        if isinstance(function, type):
            raise UsageError(f"{text} is a class; make an instance in that module, and name the instance")
        return cls(function, text)

    def __post_init__(self) -> None:
        owner, name = getattr(self.function, "__self__", None), getattr(self.function, "__name__", "")
        if isinstance(owner, Agent) or (is_live(owner) and name == "predict"):
            raise UsageError(
                f"{self.name}: give the {type(owner).__name__} itself as the policy, not its method, "
                "so that it is batched and its memory is cleared for each episode"
            )

    @property
    def name(self) -> str:
        """A function's own, without its module, and with any arguments that are bound."""
        if self.function is None:
            return RANDOM
        if self.address:
            return self.address.partition(":")[2]
        name = re.sub(r"^[^:(]*:(?:[^(]*<locals>\.)?", "", " ".join(calls.label(self.function).split()))
        return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 4]}...)"

    def player(self, observations: Space, actions: Space, contract: ContractLike) -> BaselinePlayer:
        """It, for these spaces. Of the settings, only those under `mask` apply."""
        seat = Seat(observations, actions, read_overrides(contract).mask)
        if self.function is None:
            return RandomPlayer(self.name, self.address, seat)
        return FunctionPlayer(self.function, self.name, self.address, seat)


def as_baseline(policy: Any) -> Baseline | None:
    """What the user gives as a policy, if it is a baseline."""
    if isinstance(policy, Baseline):
        return policy
    if not is_baseline(policy):
        return None
    return Baseline.named(policy) if isinstance(policy, str) else Baseline(policy, _address(policy))


def _address(function: Callable[..., Any]) -> str | None:
    module, name = getattr(function, "__module__", ""), getattr(function, "__qualname__", "")
    is_found = module != "__main__" and getattr(sys.modules.get(module), name, None) is function
    return f"{module}:{name}" if is_found else None
