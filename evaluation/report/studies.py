"""The comparisons, tests of robustness and tournaments in databases, as their functions return them."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from policyrunner.evaluation.compare import Comparison
from policyrunner.evaluation.pages import Page
from policyrunner.evaluation.robustness.findings import Robustness
from policyrunner.evaluation.studies.cases import Played
from policyrunner.evaluation.studies.roles import Compared, Perturbed, Seated, is_swept
from policyrunner.evaluation.studies.store import Entry, Store, is_database
from policyrunner.evaluation.tournament.table import Tournament
from policyrunner.tensors.errors import FileError

_ANSWERS: dict[type, Any] = {Compared: Comparison, Perturbed: Robustness, Seated: Tournament}


def read_studies(files: dict[Path, str]) -> list[tuple[Page, Played]]:
    """Every study that is complete. Policies whose robustness was tested in one env share their curves."""
    found: dict[object, Played] = {}
    for path, name in files.items():
        for played in _complete(path) if is_database(path) else ():
            first = played[0][0]
            key: object = path, first.plan
            if isinstance(first.role, Perturbed):
                settings = [first.provenance.get(each) for each in ("env_settings", "max_steps")]
                key = first.env, json.dumps(settings)
                if any(entry.model == first.model for entry, _ in found.get(key, ())):
                    for entry, _ in played:
                        entry.model += f" [{name}]"
            found.setdefault(key, []).extend(played)
    return [(_ANSWERS[type(played[0][0].role)].of(played), played) for played in found.values()]


def _complete(path: Path) -> Iterator[Played]:
    with Store(path) as store:
        studies: dict[str, list[Entry]] = {}
        for entry in store.entries():
            if not is_swept(entry.role):
                studies.setdefault(entry.plan, []).append(entry)
        for name, entries in studies.items():
            if all(store.count(entry.fingerprint, entry.seeds) == entry.episodes for entry in entries):
                if not _is_whole(entries):
                    raise FileError(
                        f"{path}: entries of the study {name!r} were changed or deleted; run it again"
                    )
                yield [(entry, store.result(entry, entry.seeds)) for entry in entries]


def _is_whole(entries: Sequence[Entry]) -> bool:
    if len({(type(entry.role), entry.seeds) for entry in entries}) > 1 or len(entries) < 2:
        return False
    pairs = {entry.role.players for entry in entries if isinstance(entry.role, Seated)}
    players = len({name for pair in pairs for name in pair})
    first = entries[0].role
    return len(pairs) == players * (players - 1) and not (isinstance(first, Perturbed) and first.kind)
