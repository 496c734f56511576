"""Playing what a database lacks, and storing each episode as it comes."""

import contextlib
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, cast

from policyrunner.envs.episodes import Episode
from policyrunner.evaluation.running import Executor, progress_bar
from policyrunner.evaluation.studies.store import Entry, Store
from policyrunner.evaluation.tasks import Playable, Task, task_size
from policyrunner.tensors.errors import PolicyRunnerError, warn


class Planned(Protocol):
    """An entry, and how to come by its job."""

    @property
    def entry(self) -> Entry: ...

    def open(self) -> Playable: ...


@dataclass(frozen=True, eq=False)
class _Share(Task):
    fingerprint: str


class Runner:
    """Plays entries into a store. Those with one fingerprint, such as copies of a file, share their episodes.

    Args:
        strict: Raise an entry's failure. Otherwise it is marked and gets no more tasks, and the others go on.

    Attributes:
        played: By fingerprint, the episodes that this runner has stored.
        seconds: By fingerprint, how long it waited for them.
    """

    def __init__(self, store: Store, planned: Sequence[Planned], *, strict: bool = False) -> None:
        self._store, self._strict = store, strict
        self._planned: dict[str | None, list[Planned]] = defaultdict(list)
        for each in planned:
            self._planned[each.entry.fingerprint].append(each)
        self._stopped: set[str] = set()
        self._noted: dict[str, set[str]] = defaultdict(set)  # the fingerprints, by topic
        self.played: dict[str, int] = defaultdict(int)
        self.seconds: dict[str, float] = defaultdict(float)
        self._since = time.perf_counter()

    def lacking(self, wanted: Sequence[tuple[Entry, range]]) -> dict[tuple[str, range], int]:
        """How many episodes are missing, by fingerprint and seeds."""
        return {
            (entry.fingerprint, seeds): count
            for entry, seeds in wanted
            if entry.fingerprint and entry.fingerprint not in self._stopped
            if (count := len(seeds) - self._store.count(entry.fingerprint, seeds))
        }

    def play(
        self,
        executor: Executor,
        wanted: Sequence[tuple[Entry, range]],
        progress: bool,
        lanes: int | None = None,
        *,
        whole: bool = False,
    ) -> None:
        """Store an episode for each entry and each of its seeds.

        With `whole`, an entry is one task. An env that ignores seeds would begin anew with each, and repeat.
        """
        if not (lacking := self.lacking(wanted)):
            return
        total = sum(lacking.values())

        def size(left: int) -> int:
            return sys.maxsize if whole else task_size(left, total, executor.size, lanes)

        with (
            progress_bar(total, progress) as advance,
            contextlib.closing(executor.run(self._tasks(lacking, size))) as outcomes,
        ):
            for task, outcome in outcomes:
                if isinstance(outcome, Episode):
                    self.add(cast(_Share, task).fingerprint, outcome)
                    advance()
                else:
                    self.fail(cast(_Share, task).fingerprint, outcome)

    def add(self, fingerprint: str, episode: Episode) -> None:
        """Store an episode, and what playing it showed."""
        self._store.add(fingerprint, episode)
        self.played[fingerprint] += 1
        before, self._since = self._since, time.perf_counter()
        self.seconds[fingerprint] += self._since - before
        env = self._planned[fingerprint][0].entry.env
        for change in episode.changes:
            self._note(fingerprint, change, topic=change, warning=f"{env}: {change}")
        if episode.note:
            self._note(fingerprint, episode.note, topic="repeating", warning=episode.note)

    def fail(self, fingerprint: str, error: PolicyRunnerError) -> None:
        """Record why a job cannot go on."""
        if fingerprint not in self._stopped:
            self._stopped.add(fingerprint)
            for planned in self._planned[fingerprint]:
                planned.entry.failure = str(error)
                self._store.update(planned.entry)
        if self._strict:
            raise error

    def _tasks(self, lacking: dict[tuple[str, range], int], size_for: Callable[[int], int]) -> Iterator[Task]:
        left = sum(lacking.values())
        for (fingerprint, seeds), count in lacking.items():
            after = left - count
            try:
                job = self._planned[fingerprint][0].open()
            except PolicyRunnerError as error:
                self.fail(fingerprint, error)
            while seeds and fingerprint not in self._stopped:
                size = size_for(left)
                # Asked only now, since another study may be filling the same database.
                missing, seeds = self._store.missing(fingerprint, seeds[:size]), seeds[size:]
                left -= len(missing)
                if missing:
                    yield _Share(job, missing, fingerprint)
            left = after

    def _note(self, fingerprint: str, text: str, *, topic: str, warning: str) -> None:
        """On a topic, one note for each entry is enough, and one warning."""
        if fingerprint in (noted := self._noted[topic]):
            return
        if not noted and not any(text in each.entry.notes for each in self._planned[fingerprint]):
            warn(warning)
        noted.add(fingerprint)
        for planned in self._planned[fingerprint]:
            planned.entry.notes = list(dict.fromkeys([*planned.entry.notes, text]))
            self._store.update(planned.entry)
