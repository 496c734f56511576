"""What the importer has to say about a model, as data."""

from dataclasses import dataclass
from enum import StrEnum


class Level(StrEnum):
    """How much a diagnostic matters."""

    ERROR = "error"  # something cannot run
    WARNING = "warning"  # it runs, but look; `strict` makes it an error
    INFORMATION = "information"  # a change that shows from outside
    COMMENT = "comment"  # a change that does not


@dataclass(frozen=True)
class Diagnostic:
    """One finding, with the name of its node (None where it concerns the whole model)."""

    level: Level
    message: str
    node: str | None = None

    def __str__(self) -> str:
        return f"{self.level}: " + (f"node {self.node!r}: " if self.node else "") + self.message
