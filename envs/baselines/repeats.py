"""Noticing a function whose actions do not follow from its arguments, so that seeds do not fix episodes."""

import copy
import io
import pickle
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import cloudpickle

from policyrunner.envs.batches import same
from policyrunner.envs.errors import FAILURES, explain
from policyrunner.envs.seed_check import STEPS, global_generators

_LARGEST_COPY = 2**24  # bytes


class Call(NamedTuple):
    """The arguments of a call as they were before it, and what it returned."""

    obs: Any
    named: dict[str, Any]
    action: Any


class RepeatCheck:
    """Keeps a function's first calls, and repeats them once the episodes are over.

    Each agent's episode is repeated alone and in order. So a function passes if it clears its own memory as
    an episode begins, and only if no other episode came in between.
    """

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self._name = function, name
        self._episodes: list[list[Call]] = []
        self._open: dict[Hashable, list[Call]] = {}
        self._left = STEPS

    @property
    def wants_more(self) -> bool:
        """Whether it has yet to hear of enough calls."""
        return self._left > 0

    def keep(self, id: Hashable, call: Call) -> None:
        """Hear of a call for an agent."""
        if id not in self._open:
            self._episodes.append(self._open.setdefault(id, []))
        try:
            self._open[id].append(call._replace(action=copy.deepcopy(call.action)))
        except Exception:  # it copies itself, and the player will say what is wrong with it
            self._left = 0
        self._left -= 1

    def end(self, ids: Iterable[Hashable]) -> None:
        """The episodes of these agents are over."""
        for id in ids:
            self._open.pop(id, None)

    def verdict(self) -> str | None:
        """Why returns may not repeat, if there is a sign of that."""
        function, before = _stand_in(self._function), global_generators()
        try:
            repeats = all(
                same(call.action, function(call.obs, **call.named))
                for calls in self._episodes
                for call in calls
            )
        except FAILURES as error:  # it did not raise the first time
            explain(error)  # which passes on an exit that is the program's own
            repeats = False
        if before != global_generators():
            return (
                f"the function {self._name} draws from np.random or random, so returns may not repeat; "
                "give it a parameter `rng`, and draw from that"
            )
        if repeats:
            return None
        return (
            f"the function {self._name} gave other actions for the same observations the second time, so "
            "returns depend on what was played before or beside an episode, and on lanes and workers; keep "
            "no state from one episode or agent to the next, and draw numbers from a parameter `rng`"
        )


class _Bounded(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _LARGEST_COPY:
            raise OverflowError("too large to copy")
        return super().write(data)


def _stand_in(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy if one is to be had, so that a function which logs its calls does not log ours."""
    try:
        cloudpickle.dump(function, buffer := _Bounded())
        return pickle.loads(buffer.getvalue())  # type: ignore[no-any-return]
    except Exception:  # an object's own pickling may raise anything
        return function
