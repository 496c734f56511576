"""Run tasks on local worker processes."""

import math
import os
import signal
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import wait

import cloudpickle

from policyrunner.envs.errors import replay_hint
from policyrunner.evaluation.tasks import Outcome, Playable, Task
from policyrunner.evaluation.workers.process import WorkerError, WorkerProcess
from policyrunner.tensors.errors import PolicyRunnerError, UsageError, warn


@dataclass(eq=False)
class _Work:
    """What is left of a task, or of a part of it."""

    task: Task
    job: bytes
    seeds: dict[int, None]  # an ordered set
    crashed: bool = False  # since its last finished episode
    deadline: float = math.inf


class WorkerPool:
    """Up to `size` workers, which start as tasks need them and last until `close`."""

    def __init__(self, size: int) -> None:
        if os.name != "posix":
            raise UsageError("workers and timeouts need Linux or macOS; here, use one worker and no timeout")
        self.size, self.timeout = size, math.inf
        self.workers: dict[WorkerProcess, _Work | None] = {}
        self.waiting: deque[_Work] = deque()
        self.last: tuple[Playable, bytes] | None = None  # consecutive tasks mostly share their job
        self.warned: set[str] = set()

    def run(self, tasks: Iterable[Task], timeout: float | None = None) -> Generator[Outcome, None, None]:
        """Yield each episode as it finishes, once, with its task.

        A task that cannot go on yields one error in place of its remaining episodes, and the other tasks
        continue. `tasks` is read only as workers fall idle. What a dead worker dropped is played again; an
        episode that kills its worker twice, or that takes more than `timeout` seconds when played alone, is
        a `WorkerError` with its seed. Leaving early closes the pool.
        """
        tasks, self.timeout, self.warned = iter(tasks), timeout or math.inf, set()
        try:
            while True:
                yield from self._draw(tasks)
                self._assign()
                if not any(self.workers.values()):
                    return
                yield from self._listen()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """End all workers, and drop what they had left to play."""
        self.waiting.clear()
        while self.workers:
            self.workers.popitem()[0].kill()

    def _listen(self) -> Iterator[Outcome]:
        busy = {worker: work for worker, work in self.workers.items() if work}
        patience = min(work.deadline for work in busy.values()) - time.monotonic()
        ready = wait([worker.connection for worker in busy], min(patience, 60))
        now = time.monotonic()  # read once: the time that our caller takes is no worker's fault
        for worker, work in busy.items():
            if self.workers.get(worker) is not work:
                continue
            if worker.connection in ready:
                yield from self._receive(worker, work)
            elif now >= work.deadline:
                yield from self._lose(worker, work, hung=True)

    def _draw(self, tasks: Iterator[Task]) -> Iterator[Outcome]:
        """Take new tasks until there is work for every worker."""
        free = self.size - sum(work is not None for work in self.workers.values())
        while len(self.waiting) < free and (task := next(tasks, None)):
            try:
                if self.last is None or self.last[0] is not task.job:
                    self.last = task.job, cloudpickle.dumps(task.job)
            except Exception as error:  # an object's own pickling may raise anything
                remedy = (
                    "give an env id, or a factory and functions that hold nothing open, or use one worker"
                )
                yield task, UsageError(f"the job cannot be sent to a worker ({error}); {remedy}")
            else:
                self.waiting.append(_Work(task, self.last[1], dict.fromkeys(task.seeds)))

    def _assign(self) -> None:
        idle = [worker for worker, work in self.workers.items() if work is None]
        # All start before any is sent to, so that they load side by side.
        while len(idle) < len(self.waiting) and len(self.workers) < self.size:
            try:
                idle.append(WorkerProcess(self.waiting[0].task.job, self.waiting[0].job))
            except OSError as error:
                raise WorkerError(f"cannot start a worker ({error}); use fewer workers") from None
            self.workers[idle[-1]] = None
        while idle and self.waiting:
            worker, work = idle.pop(), self.waiting.popleft()
            self.workers[worker] = work
            worker.send(work.job, list(work.seeds))

    def _receive(self, worker: WorkerProcess, work: _Work) -> Iterator[Outcome]:
        try:
            kind, value = worker.connection.recv()
        except (EOFError, OSError):
            yield from self._lose(worker, work, hung=False)
            return
        if kind in ("started", "episode"):
            work.deadline = time.monotonic() + self.timeout
        if kind == "episode":
            del work.seeds[value.seed]
            work.crashed = False
            yield work.task, value
        elif kind == "warning" and value not in self.warned:
            self.warned.add(value)
            warn(value)
        elif kind == "done":
            self.workers[worker] = None
            if value is not None:
                yield self._fail(work.task, value)

    def _lose(self, worker: WorkerProcess, work: _Work, *, hung: bool) -> Iterator[Outcome]:
        """Lanes share a process, so an episode is blamed only once it has failed by itself."""
        del self.workers[worker]
        code = worker.kill()
        if not work.seeds:
            return
        if not hung and not work.crashed:
            self.waiting.appendleft(_Work(work.task, work.job, work.seeds, crashed=True))
        elif len(work.seeds) > 1:
            self.waiting.extendleft(_Work(work.task, work.job, {seed: None}) for seed in reversed(work.seeds))
        else:
            (seed,) = work.seeds
            cause = (
                f"passed the timeout of {self.timeout:g} s" if hung else f"killed its worker ({_death(code)})"
            )
            remedy = replay_hint(seed)
            yield self._fail(work.task, WorkerError(f"the episode with seed {seed} {cause}. {remedy}", seed))

    def _fail(self, task: Task, error: PolicyRunnerError) -> Outcome:
        """Give up what is left of a task, wherever its parts are."""
        self.waiting = deque(work for work in self.waiting if work.task is not task)
        for worker, work in list(self.workers.items()):
            if work and work.task is task:
                del self.workers[worker]
                worker.kill()
        return task, error


def _death(code: int) -> str:
    return f"exit code {code}" if code >= 0 else signal.strsignal(-code) or f"signal {-code}"
