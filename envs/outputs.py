"""What a player's models give besides their actions, such as scores and values."""

from collections.abc import Iterable
from typing import Any, TypeAlias

from policyrunner.agents.agent import Agent
from policyrunner.envs.batches import take
from policyrunner.envs.players import agents_of
from policyrunner.envs.team import Member, Player, Team
from policyrunner.tensors.errors import UsageError

Outputs: TypeAlias = bool | str | Iterable[str] | None  # True stands for all


def giving(player: Player, outputs: Outputs) -> Player:
    """A player that acts alike, and whose models give these outputs too."""
    if outputs is None or outputs is False:
        return player
    names = outputs if isinstance(outputs, str) or not isinstance(outputs, Iterable) else list(outputs)
    if not agents_of(player) and names and names is not True:
        raise UsageError("only a model has outputs, and none plays here; leave out `outputs`")

    def twin(member: Member) -> Member:
        return member.with_outputs(names) if isinstance(member, Agent) else member

    return player.mapped(twin) if isinstance(player, Team) else twin(player)


def has_outputs(player: Player) -> bool:
    """Whether any of its models gives some."""
    return any(agent.outputs for agent in agents_of(player))


def last_outputs(player: Player, rows: int) -> list[dict[Any, Any]]:
    """For each row of its last decision, the outputs by name. A team's are by agent, and then by name."""
    if not isinstance(player, Team):
        batch = player.outputs if isinstance(player, Agent) else {}
        return [take(batch, row) for row in range(rows)]
    found: list[dict[Any, Any]] = [{} for _ in range(rows)]
    for members in player.calls:
        each = last_outputs(player.agents[members[0][1]], len(members))
        for (row, name), outputs in zip(members, each, strict=True):
            found[row][name] = outputs
    return found
