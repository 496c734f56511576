"""A study of jobs that are ready in this process, as `compare`, `robustness` and `tournament` make them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

from policyrunner.envs.episodes import Episode, plain
from policyrunner.envs.errors import EpisodeError
from policyrunner.envs.options import RunOptions
from policyrunner.envs.players import files_of
from policyrunner.evaluation.result import Result
from policyrunner.evaluation.running import (
    Interrupted,
    Job,
    choose_workers,
    open_executor,
    warn_of_absent_info,
)
from policyrunner.evaluation.studies.fingerprints import KnownEnv, digest, job_digest
from policyrunner.evaluation.studies.roles import Role
from policyrunner.evaluation.studies.runner import Runner
from policyrunner.evaluation.studies.store import LAST_FIRST_SEED, Entry, Store
from policyrunner.policies.support.files import PathLike, check_output
from policyrunner.tensors.errors import PolicyRunnerError, UsageError

Played: TypeAlias = list[tuple[Entry, Result]]


@dataclass(frozen=True, eq=False)
class Case:
    """A job, under its labels.

    Attributes:
        entry: Its `role` is all that the answer needs besides the episodes, so that a report can give it too.
    """

    job: Job
    entry: Entry

    @classmethod
    def of(cls, job: Job, study: str, model: str, role: Role, options: str = "") -> "Case":
        """A database keeps the cases of a `study` until one of that name is run again."""
        entry = Entry(
            plan=study,
            model=model,
            env=job.source.name,
            options=options,
            method=model,
            seed=job.options.seeds.start,
            episodes=len(job.options.seeds),
            notes=job.notes(),
            provenance=plain(job.provenance()),
            role=role,
        )
        return cls(job, entry)

    def open(self) -> Job:
        return self.job


def study_name(question: str, job: Job, *more: object) -> str:
    """A name that is the same whenever a question is asked of this env, with these settings."""
    return f"{question} {digest(job.source.describe(), job.options.max_steps, more)[:8]}"


def check_database(database: PathLike | None, jobs: Iterable[Job]) -> Path | None:
    """Where episodes will be stored, if anywhere."""
    if database is None:
        return None
    for job in (jobs := list(jobs)):
        if not job.source.portable:
            raise UsageError(
                f"{job.source.name}: episodes in a ready-made env cannot be resumed; "
                "give an id or a function that makes one env, or drop the database"
            )
        if job.options.seed > LAST_FIRST_SEED:
            raise UsageError(
                f"seed is {job.options.seed}, but a database takes none above {LAST_FIRST_SEED}; "
                "use a smaller one"
            )
    return check_output(database, [file for job in jobs for file in files_of(job.agent)])


def play_cases(cases: Sequence[Case], options: RunOptions, database: PathLike | None) -> Played:
    """Each case's entry and result. Those with one job share its episodes.

    The first failure is raised. Ctrl-C raises `Interrupted`, with the episodes of the first unfinished case.
    """
    jobs = list(dict.fromkeys(case.job for case in cases))
    path = check_database(database, jobs)
    prints = _fingerprints(jobs) if path else {job: str(number) for number, job in enumerate(jobs)}
    for case in cases:
        case.entry.fingerprint = prints[case.job]
        case.job.source.wrapper_check.warn(case.job.source.wrapper_check.changes)
    with Store(path, create=True) as store:
        entries = [case.entry for case in cases]
        seen = {entry.fingerprint: entry.notes for entry in store.entries()}
        for entry in entries:  # what the stored episodes showed still holds
            entry.notes = list(dict.fromkeys([*entry.notes, *seen.get(entry.fingerprint, ())]))
        store.replace_entries({entry.plan for entry in entries}, entries)
        runner = Runner(store, cases, strict=True)
        try:
            _play(runner, store, prints, entries, options)
        except PolicyRunnerError as error:
            if failed := next((entry for entry in entries if entry.failure), None):
                error.args = (f"{failed.label}: {error}",)
            raise
        except KeyboardInterrupt:
            for entry in entries:
                if store.count(entry.fingerprint, entry.seeds) < entry.episodes:
                    raise Interrupted.short_of(entry.episodes, store.result(entry, entry.seeds)) from None
            raise
        played = [(entry, _result(runner, store, entry)) for entry in entries]
    warn_of_absent_info(cases[0].job, played[0][1])
    return played


def _fingerprints(jobs: Sequence[Job]) -> dict[Job, str]:
    """Each env is known by the options that made it, which may differ from job to job."""
    made = {job.source: job.options for job in jobs}
    envs = {source: KnownEnv.of(source, options) for source, options in made.items()}
    return {job: job_digest(job, envs[job.source]) for job in jobs}


def _play(
    runner: Runner, store: Store, prints: dict[Job, str], entries: list[Entry], options: RunOptions
) -> None:
    wanted = [(entry, entry.seeds) for entry in entries]
    lacking = runner.lacking(wanted)
    if not (jobs := [job for job, fingerprint in prints.items() if (fingerprint, options.seeds) in lacking]):
        return
    first, workers = prints[jobs[0]], 1

    def first_episodes() -> Iterator[Episode]:
        nonlocal workers
        seeds = store.missing(first, options.seeds)
        _, workers = yield from choose_workers(jobs, seeds, sum(lacking.values()) - len(seeds))

    try:
        for episode in first_episodes():
            runner.add(first, episode)
    except EpisodeError as error:
        runner.fail(first, error)
    with open_executor(workers, options) as executor:
        runner.play(executor, wanted, options.progress, options.lanes, whole=executor.is_here)


def _result(runner: Runner, store: Store, entry: Entry) -> Result:
    result, fingerprint = store.result(entry, entry.seeds), str(entry.fingerprint)
    is_timed = runner.played[fingerprint] == len(result)
    return replace(result, seconds=runner.seconds[fingerprint]) if is_timed else result
