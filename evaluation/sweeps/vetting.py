"""Looking at every checkpoint before any is played: its fingerprint, whether it fits, what is assumed."""

import contextlib
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from policyrunner.evaluation.sweeps.store import Entry
from policyrunner.evaluation.sweeps.trials import Trial
from policyrunner.tensors.errors import PolicyRunnerError, PolicyRunnerWarning, warn

_MOST_WARNINGS = 10


def vet(trials: Sequence[Trial], earlier: Sequence[Entry]) -> None:
    """Fill in each trial's entry. What `earlier` entries have settled is not compiled again."""
    known = {(entry.model, entry.fingerprint): entry for entry in earlier if entry.provenance}
    for trial in trials:
        try:
            _vet(trial, known)
        except PolicyRunnerError as error:
            trial.entry.fingerprint, trial.entry.failure = None, str(error)
    for message in _remarks([trial.entry for trial in trials], earlier):
        warn(message)


def _vet(trial: Trial, known: Mapping[tuple[str, str | None], Entry]) -> None:
    entry = trial.entry
    with _caught() as messages:
        order = trial.read()
        entry.fingerprint = order.fingerprint
        before = known.get((entry.model, entry.fingerprint))
        paths = {"model_path": str(trial.model), "normalize_path": trial.normalize and str(trial.normalize)}
        if before and paths.items() <= before.provenance.items():
            entry.provenance, notes = before.provenance, before.notes
        else:
            job = order.build()
            entry.provenance, notes = job.provenance() | paths, job.notes()
    # Without the model's name, one remark serves for all the checkpoints that share it.
    entry.notes = list(dict.fromkeys([*(text.removeprefix(f"{entry.model}: ") for text in messages), *notes]))


@contextlib.contextmanager
def _caught() -> Iterator[list[str]]:
    """Collect our own warnings, and let others through."""
    messages: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", PolicyRunnerWarning)
        yield messages
    for found in caught:
        if issubclass(found.category, PolicyRunnerWarning):
            messages.append(str(found.message))
        else:
            warnings.warn_explicit(found.message, found.category, found.filename, found.lineno)


def _remarks(entries: Sequence[Entry], earlier: Sequence[Entry]) -> Iterator[str]:
    def share(count: int) -> str:
        return f"{count:,} of {len(entries):,} entries"

    notes = Counter(note for entry in entries for note in entry.notes)
    for note, count in notes.most_common(_MOST_WARNINGS):
        flag = re.search(r"--(set|normalize|contract)\b", note)
        yield f"{share(count)}: {note}" + (f" (in a plan, `{flag[1]}` under [[models]])" if flag else "")
    if len(notes) > _MOST_WARNINGS:
        yield f"there are {len(notes) - _MOST_WARNINGS:,} more such notes; --json and the report list them"
    if unfit := [entry for entry in entries if entry.failure]:
        yield f"{share(len(unfit))} cannot be played, the first being {unfit[0].label} in {unfit[0].env}"
    old = {(entry.plan, entry.label, entry.env): entry.fingerprint for entry in earlier}
    changed = [
        entry
        for entry in entries
        if entry.fingerprint
        and old.get((entry.plan, entry.label, entry.env)) not in (None, entry.fingerprint)
    ]
    if changed:
        yield (
            f"{share(len(changed))}, such as {changed[0].label}, no longer have the model, statistics, "
            "contract, env or package versions of the last sweep, so its episodes do not count for them"
        )
