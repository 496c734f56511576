"""What a reader of checkpoints is given, and what it gives back."""

import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import onnx

from policyrunner.policies.limits import Limits
from policyrunner.policies.readers.facts import Facts, Network, Question


@dataclass(frozen=True)
class Given:
    """A file, a folder or some bytes, which may be a checkpoint."""

    name: str  # for messages
    place: Path | bytes = field(repr=False)
    limits: Limits
    network: Network = field(default_factory=Network)
    critic: bool = False  # whether the graph is to give the critic's outputs too

    @property
    def path(self) -> Path | None:
        """The file or the folder, if there is one."""
        return self.place if isinstance(self.place, Path) else None

    def open(self) -> BinaryIO:
        """The contents, to read only what is needed of them."""
        return self.place.open("rb") if isinstance(self.place, Path) else io.BytesIO(self.place)


@dataclass(frozen=True)
class Translation:
    """A checkpoint as a graph, with what it declares."""

    model: onnx.ModelProto
    facts: Facts
    contract: Mapping[str, Any] = field(default_factory=dict)  # laid out as a contract file, spaces as text
    files: tuple[Path, ...] = ()  # all that were read, the weights' first; by default the given one
    questions: tuple[Question, ...] | None = None  # None if no setting of `Network` applies to the format
    has_critic: bool = False  # whether `Given.critic` would add outputs
