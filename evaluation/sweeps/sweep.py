"""A sweep from start to end."""

import functools
import os
from pathlib import Path

from policyrunner.envs.options import RunOptions
from policyrunner.evaluation.running import cores, open_executor
from policyrunner.evaluation.studies.runner import Runner
from policyrunner.evaluation.studies.store import Entry, Store
from policyrunner.evaluation.sweeps import patterns
from policyrunner.evaluation.sweeps.crossing import cross
from policyrunner.evaluation.sweeps.entries import check_entries
from policyrunner.evaluation.sweeps.plan import Plan, read_plan
from policyrunner.evaluation.sweeps.racing import race
from policyrunner.evaluation.sweeps.standings import Standings, contests, score, winners
from policyrunner.policies.support.files import PathLike, as_path, check_output


def sweep(
    plan: PathLike,
    *,
    database: PathLike | None = None,
    workers: int | None = 1,
    ray: str | None = None,
    progress: bool = True,
) -> Standings:
    """Play what a TOML plan asks for and its database lacks, then score each env's winner on fresh seeds.

    >>> standings = sweep("plan.toml", workers=4)  # doctest: +SKIP
    >>> standings.winners[0].fresh.mean, standings.failures  # doctest: +SKIP

    A checkpoint that cannot be played raises nothing: it is among the answer's `failures`.

    Args:
        database: The SQLite file; by default the plan's `database`, or the plan's name with `.sqlite`.
        workers: Local processes to play on. None takes every core.
        ray: The address of a running Ray cluster to play on instead, or "auto".
        progress: Show a bar, if standard error is a terminal.
    """
    file = as_path(plan)
    stated = read_plan(file)
    options = RunOptions(workers=workers, ray=ray, timeout=stated.timeout, progress=progress)
    path = check_output(database or _database_of(stated, file), [file])
    planned = cross(stated, file, name := _name_of(file, path))
    check_output(path, {each.model for each in planned if not each.baseline})
    entries = [each.entry for each in planned]
    with open_executor(workers or cores(), options) as executor, Store(path, create=True) as store:
        check_entries(planned, earlier := store.entries())
        store.replace_entries({name, *_former_names(file, path, earlier)}, entries)
        runner = Runner(store, planned)
        play = functools.partial(runner.play, executor, progress=progress)
        if stated.race:
            race(store, entries, play)
        else:
            play([(entry, entry.seeds) for entry in entries])
        scores = [score(store, entry, entry.seeds) for entry in entries]
        play([(best.entry, best.entry.fresh_seeds) for best, *_ in contests(scores)])
        return Standings(path, scores, winners(store, scores), sum(runner.played.values()))


def _database_of(plan: Plan, file: Path) -> Path:
    if plan.database is None:
        return file.with_suffix(".sqlite")
    return patterns.locate(patterns.portable(plan.database), file.parent)


def _name_of(plan: Path, database: Path) -> str:
    """A plan's name in its database, which holds when the two are moved together."""
    try:
        return Path(os.path.relpath(plan.resolve(), database.resolve().parent)).as_posix()
    except ValueError:  # they are on different drives
        return plan.resolve().as_posix()


def _former_names(plan: Path, database: Path, earlier: list[Entry]) -> set[str]:
    """What a plan was called before it or the database moved: paths to its file name that lead nowhere."""
    namesakes = {entry.plan for entry in earlier if Path(entry.plan).name == plan.name}
    return {name for name in namesakes if not os.path.exists(database.resolve().parent / name)}
