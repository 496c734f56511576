"""A wrapper is a rule and a host: what it does to batches, and how a single or vector env meets that."""

from typing import Any, NamedTuple, TypeAlias

from gymnasium import Space

from policyrunner.envs.batches import Batch, Flags, Indices

Info: TypeAlias = dict[str, Any]


class Seen(NamedTuple):
    """What some lanes of the wrapped env show, with a row for each."""

    lanes: Indices
    obs: Batch
    masks: Flags | None


class Rule:
    """What a wrapper does, written once over batches. By default it changes nothing.

    A rule's constructor calls `_wrap`, and then `_expose` if it changes a space. The host provides those two.
    """

    _width: int  # the number of lanes
    _inner_observations: Space[Any]  # the spaces of one wrapped env
    _inner_actions: Space[Any]
    _masked = False  # whether the rule reads action masks

    def _wrap(self, env: Any, arguments: dict[str, Any], steps: int = 1) -> None:
        """Take the env. Each of the caller's actions lasts for `steps` of its steps."""
        raise NotImplementedError

    def _expose(self, *, observations: Space[Any] | None = None, actions: Space[Any] | None = None) -> None:
        """Show the caller other spaces for one env."""
        raise NotImplementedError

    def _begin(self, lanes: Indices, seeds: list[int | None]) -> None:
        """Episodes start in these lanes. Their first observations follow."""

    def _show(self, seen: Seen) -> tuple[Batch, Info]:
        """The caller's observations, and batched entries for `info`. Called once for each observation."""
        return seen.obs, {}

    def _act(self, seen: Seen, actions: Batch) -> Batch:
        """The wrapped env's actions, from the caller's. Called for each step of the wrapped env."""
        return actions
