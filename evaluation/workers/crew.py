"""Who plays: this process, local workers, or a Ray cluster. The episodes are the same from all three."""

import contextlib
import functools
import numbers
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass

from policyrunner.envs.errors import check_count
from policyrunner.evaluation.workers import cluster
from policyrunner.evaluation.workers.pool import Pool
from policyrunner.evaluation.workers.tasks import Outcome, Task
from policyrunner.tensors.errors import PolicyRunnerError, UsageError


@dataclass(frozen=True)
class Crew:
    """A function with the contract of `Pool.run`, and about how many tasks it plays at once."""

    run: Callable[[Iterable[Task]], Generator[Outcome, None, None]]
    size: int


def check_crew(workers: int | None, timeout: float | None, ray: str | None) -> None:
    """Refuse, ahead of any work, options that name no crew."""
    if workers is not None:
        check_count("workers", workers)
    if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout > 0):
        raise UsageError(f"timeout is {timeout!r}; expected a number of seconds above 0")
    if ray is not None:
        cluster.resolve(ray)
        if workers not in (None, 1):
            raise UsageError("on Ray, the cluster's CPUs are the workers; give either workers or ray")


@contextlib.contextmanager
def assembled(workers: int, timeout: float | None, ray: str | None) -> Iterator[Crew]:
    """A crew for a block. A timeout needs a process that can be killed, so it takes a worker even for one."""
    if ray is not None:
        with cluster.connected(ray) as cpus:
            yield Crew(functools.partial(cluster.run, timeout=timeout), cpus)
    elif workers > 1 or timeout:
        with contextlib.closing(Pool(workers)) as pool:
            yield Crew(functools.partial(pool.run, timeout=timeout), workers)
    else:
        yield Crew(_run_here, 1)


def _run_here(tasks: Iterable[Task]) -> Generator[Outcome, None, None]:
    for task in tasks:
        try:
            for episode in task.job.play(task.seeds):
                yield task, episode
        except PolicyRunnerError as error:
            yield task, error
