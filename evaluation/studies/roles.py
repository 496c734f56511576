"""What an entry stands for in its study. These are stored, so a field is never renamed or taken away."""

from typing import Annotated, Any, TypeAlias

from msgspec import Meta, Struct

Name = Annotated[str, Meta(min_length=1)]


class Dropped(Struct, frozen=True, tag="dropped"):
    """It left a sweep's race, after the entry's `episodes`."""


class Compared(Struct, frozen=True, tag="compared"):
    """The first such entry of a study is the baseline, and the others are candidates."""

    confidence: Annotated[float, Meta(gt=0, lt=1)]
    margin: Annotated[float, Meta(gt=0)] | None


class Perturbed(Struct, frozen=True, tag="perturbed"):
    """One thing is changed: an argument of the env, or else what `kind` names. With no kind, nothing is."""

    kind: Name | None = None
    level: Any = None
    is_argument: bool = False


class Seated(Struct, frozen=True, tag="seated"):
    """Two players of a tournament, and the agents that each controls."""

    players: tuple[Name, Name]
    sides: tuple[list[str], list[str]]


Role: TypeAlias = Dropped | Compared | Perturbed | Seated


def is_swept(role: Role | None) -> bool:
    """Whether an entry is a sweep's."""
    return role is None or isinstance(role, Dropped)
