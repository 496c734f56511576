"""The episode runner: plays a job in this process, on local workers or on Ray, with the same episodes.

Each of them calls `Job.play`. `workers` is imported only where another process plays.
"""

import contextlib
import functools
import math
import os
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from typing_extensions import Self

from policyrunner.envs.episodes import Episode, Step
from policyrunner.envs.options import RunOptions
from policyrunner.envs.players import Policies, agents_of, describe, player_for
from policyrunner.envs.rollout import RolloutLoop
from policyrunner.envs.source import EnvSource
from policyrunner.envs.team import Player
from policyrunner.evaluation.result import Result, ResultBuilder
from policyrunner.evaluation.tasks import Outcome, Task, split
from policyrunner.evaluation.versions import versions
from policyrunner.policies.backends.registry import BUILT_IN
from policyrunner.tensors.errors import PolicyRunnerError, UsageError, warn

_REDRAW_SECONDS = 0.1
_PROBE_SECONDS = 0.1  # of playing, to learn how long the rest will take
_WORKER_SECONDS = 2.0  # of work, for which a worker is worth starting
_CUT_SHORT = "interrupted short of {:,} episodes; the shorter ones finish first, so these are no fair sample"


@dataclass(frozen=True, eq=False)
class Job:
    """An agent, a source of envs, and the options to play with.

    Under cloudpickle it carries the model, the contract and the statistics, and so needs no file where it
    lands. An episode depends only on the job and its seed, never on which others are played beside it.
    """

    agent: Player
    source: EnvSource
    options: RunOptions
    observers: Sequence[Callable[[Step], object]] = ()  # called with every step, which costs time
    side: Sequence[str] = ()  # the agents whose rewards make up the return, if not all

    @classmethod
    def build(cls, policy: Policies, source: EnvSource, options: RunOptions) -> Self:
        """Fit a policy to the source's spaces, or take an agent that is ready."""
        return cls.of(player_for(policy, source, **options.for_agent), source, options)

    @classmethod
    def of(cls, agent: Player, source: EnvSource, options: RunOptions, side: Sequence[str] = ()) -> Self:
        """The job of a player that was made with these options."""
        # The agent holds these now. As they were given, such as a live VecNormalize, they might not pickle.
        settled: dict[str, Any] = dict.fromkeys(options.for_agent)
        if source.robot_facts:
            settled["info_keys"] = [
                *dict.fromkeys([*source.metadata.get("info_keys", ()), *options.info_keys])
            ]
        return cls(agent, source, replace(options, **settled), side=side)

    def play(self, seeds: Sequence[int], until: float = math.inf) -> Generator[Episode, None, None]:
        """Play an episode for each seed in this process, and yield each as it finishes, up to a time.

        The envs that were made are closed when the iterator ends or is closed.
        """
        with RolloutLoop(self.agent, self.source, seeds, self.options) as loop:
            for event in loop.run(steps=bool(self.observers), until=until):
                if isinstance(event, Episode):
                    yield _for_side(event, self.side) if self.side else event
                else:
                    for observer in self.observers:
                        observer(event)

    @property
    def survives_fork(self) -> bool:
        """Whether what is compiled is all ours. A plug-in's program may hold a device or a connection."""
        return all(name in BUILT_IN for agent in agents_of(self.agent) for name in agent.backend.split("+"))

    def provenance(self) -> dict[str, Any]:
        """All that decides the returns, as plain data. Lanes and workers do not."""
        settings = self.source.describe()
        named = [text.partition(":")[0] for text in (self.source.name, *settings["wrappers"]) if ":" in text]
        named += [self.source.simulator] if self.source.training else []
        return {
            **describe(self.agent),
            "env": self.source.name,
            "env_settings": settings,
            **self.source.describe_training(),
            "env_ready_made": not self.source.owned,  # then its settings may not say all
            **({"side": list(self.side)} if self.side else {}),
            "max_steps": self.options.max_steps,
            "reuse_envs": self.options.reuse_envs,
            "versions": versions(named),
        }

    def notes(self) -> list[str]:
        """What a reader of the returns should know, as far as is known before playing."""
        wrappers = self.source.wrapper_check
        return [*self.source.training_notes, *wrappers.changes, *wrappers.unseen, *self.seed_notes()]

    def seed_notes(self) -> list[str]:
        """Why the episodes might not repeat."""
        reused = "envs were reused: if they remember earlier episodes, returns depend on lanes and workers"
        if self.source.reuses_envs and not self.source.notes:
            return [f"{reused}; with an id, or a function that makes one env, each episode gets a new one"]
        return [*self.source.notes, *([reused] if self.options.reuse_envs else [])]


def _for_side(episode: Episode, side: Sequence[str]) -> Episode:
    earned = episode.agent_returns or {}
    return replace(episode, total_reward=math.fsum(earned[name] for name in side))


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during an evaluation. `result` holds the episodes that had finished."""

    def __init__(self, result: Result) -> None:
        super().__init__(f"after {len(result):,} episodes, which are in this exception's .result")
        self.result = result

    @classmethod
    def short_of(cls, episodes: int, result: Result) -> Self:
        """With a result that lacks some of so many episodes, and says so."""
        return cls(replace(result, notes=[*result.notes, _CUT_SHORT.format(episodes)]))


def run_job(job: Job) -> Result:
    """Play the episodes that a job's options ask for. Ctrl-C raises `Interrupted`, with the finished ones."""
    options, provenance, rows, began = job.options, job.provenance(), ResultBuilder(), time.perf_counter()
    wrappers = job.source.wrapper_check
    wrappers.warn(wrappers.changes)
    try:
        with (
            progress_bar(len(options.seeds), options.progress) as advance,
            contextlib.closing(_play(job)) as episodes,
        ):
            for episode in episodes:
                rows.add(episode)
                wrappers.warn(episode.changes)
                advance()
    except KeyboardInterrupt:
        finished = rows.build(provenance, job.notes(), time.perf_counter() - began)
        raise Interrupted.short_of(len(options.seeds), finished) from None
    result = rows.build(provenance, job.notes(), time.perf_counter() - began)
    warn_of_absent_info(job, result)
    return result


def warn_of_absent_info(job: Job, result: Result) -> None:
    """A key that no episode has is most likely misspelt."""
    for key in job.options.info_keys:
        if key not in result.info:
            warn(f"{job.source.name}: no episode's last info has {key!r}, so the result has no such column")


def _play(job: Job) -> Generator[Episode, None, None]:
    seeds, workers = yield from choose_workers([job], job.options.seeds)
    if not _takes_process(workers, job.options):
        yield from job.play(seeds) if seeds else ()
        return
    with open_executor(workers, job.options) as executor:
        tasks = (Task(job, part) for part in split(seeds, executor.size, job.options.lanes))
        with contextlib.closing(executor.run(tasks)) as outcomes:
            for _, outcome in outcomes:
                if isinstance(outcome, PolicyRunnerError):
                    raise outcome
                yield outcome


def choose_workers(
    jobs: Sequence[Job], seeds: Sequence[int], later: int = 0
) -> Generator[Episode, None, tuple[Sequence[int], int]]:
    """Settle how many workers play the first job's seeds, and `later` episodes of the others.

    With `workers=None`, they are as many as the first episodes show to be worth their start-up. Those are
    yielded, and the seeds that are left are returned with the number.
    """
    job, options = jobs[0], jobs[0].options
    workers, elsewhere = options.workers, _takes_process(1, options)
    if job.observers or job.source.render_mode == "human":
        if workers not in (None, 1) or elsewhere:
            raise UsageError(
                "--record, --minari and --render play in this process; drop workers, ray and timeout"
            )
        workers = 1
    if workers is None:
        # Where returns depend on how episodes are shared out, the clock must not decide that.
        shareable = all(each.source.portable and not each.seed_notes() for each in jobs)
        workers = min(cores(), len(seeds) + later) if shareable else 1
        if workers > 1 and not elsewhere:
            seeds, workers = yield from _probe(job, seeds, later, workers)
    if _takes_process(workers, options) and not job.source.portable:
        raise UsageError(
            f"{job.source.name}: workers, Ray and timeouts need envs that other processes can make; "
            "give an id, or a function that makes one env"
        )
    return seeds, workers


def _takes_process(workers: int, options: RunOptions) -> bool:
    return workers > 1 or options.timeout is not None or options.ray is not None


def _probe(
    job: Job, seeds: Sequence[int], later: int, most: int
) -> Generator[Episode, None, tuple[Sequence[int], int]]:
    """Play the first few episodes. Returns the other seeds, and how many workers all that is left is worth.

    All other cores wait meanwhile, so the first episode is given up once it shows that each is needed.
    """
    began, enough = time.perf_counter(), max(most * _WORKER_SECONDS / (len(seeds) + later), _PROBE_SECONDS)
    if not (first := list(job.play(seeds[:1], until=began + enough))):
        return seeds, most
    pace, seeds, size = time.perf_counter() - began, seeds[1:], 4
    yield from first
    while seeds and (start := time.perf_counter()) - began < _PROBE_SECONDS:
        yield from job.play(seeds[:size])
        pace = (time.perf_counter() - start) / len(seeds[:size])
        seeds, size = seeds[size:], size * 4
    left = len(seeds) + later
    return seeds, max(1, min(most, left, math.floor(pace * left / _WORKER_SECONDS)))


@dataclass(frozen=True)
class Executor:
    """A function with the contract of `WorkerPool.run`, and about how many tasks it plays at once."""

    run: Callable[[Iterable[Task]], Generator[Outcome, None, None]]
    size: int

    @property
    def is_here(self) -> bool:
        """Whether it plays in this process."""
        return self.run is _run_here


@contextlib.contextmanager
def open_executor(workers: int, options: RunOptions) -> Iterator[Executor]:
    """An executor for a block. A timeout always takes a worker, since it needs a process to kill."""
    if options.ray is not None:
        from policyrunner.evaluation.workers import cluster

        with cluster.connected(options.ray) as cpus:
            yield Executor(functools.partial(cluster.run, timeout=options.timeout), cpus)
    elif workers > 1 or options.timeout:
        from policyrunner.evaluation.workers.pool import WorkerPool

        with contextlib.closing(WorkerPool(workers)) as pool:
            yield Executor(functools.partial(pool.run, timeout=options.timeout), workers)
    else:
        yield Executor(_run_here, 1)


def _run_here(tasks: Iterable[Task]) -> Generator[Outcome, None, None]:
    for task in tasks:
        try:
            for episode in task.job.play(task.seeds):
                yield task, episode
        except PolicyRunnerError as error:
            yield task, error


def cores() -> int:
    """How many workers this process can keep busy."""
    if os.name != "posix":
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def progress_bar(total: int, wanted: bool) -> Iterator[Callable[[], None]]:
    """Give a function to call after each of `total` episodes. The bar is on standard error."""
    if not (wanted and sys.stderr and sys.stderr.isatty()):
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = ("episodes", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    # No thread redraws it: a process with threads cannot fork its workers.
    with Progress(
        *columns,
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        row, drawn = bar.add_task("", total=total), 0.0

        def advance() -> None:
            nonlocal drawn
            bar.advance(row)
            if (now := time.monotonic()) - drawn > _REDRAW_SECONDS:
                bar.refresh()
                drawn = now

        yield advance
