"""What can go wrong in making an env, and in playing it."""

import math
import numbers
import signal
import sys
import traceback
from typing import Any, TypeGuard

from policyrunner.policies.errors import MissingExtraError
from policyrunner.tensors.errors import PolicyRunnerError, UsageError, warn

# What an env's code may raise. Left alone, its `sys.exit()` would end a command as if all had gone well.
FAILURES = (Exception, SystemExit)


class EnvError(UsageError):
    """An env cannot be made, is of a kind that cannot be played, or misbehaves."""


class EpisodeError(PolicyRunnerError):
    """An episode cannot go on: its env raised or misbehaved, or no action could be chosen.

    `seed` names the episode. `step` counts from 0, so it is also the number of steps that succeeded.
    """

    def __init__(self, env: str, seed: int, step: int, cause: str) -> None:
        place = f"{env}, episode with seed {seed}, step {step}"
        super().__init__(f"{place}: {cause.rstrip('.')}. {replay_hint(seed)}")
        self.seed = seed
        self.step = step


def replay_hint(seed: int) -> str:
    """The sentence that ends the message of a failed episode."""
    return f"To play this episode alone, use --seed {seed} --episodes 1"


def explain(error: BaseException) -> str:
    """An exception from someone else's code, as part of a sentence.

    An exit from a signal handler is raised again: it is the program's, wherever the signal arrived.
    """
    if isinstance(error, SystemExit):
        handlers = [getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()]
        if any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise error
        code = "" if error.code is None else repr(error.code)
        return f"sys.exit({code}), which only the main program may call"
    if isinstance(error, PolicyRunnerError):
        return str(error)
    return f"{type(error).__name__}: {error}".rstrip(":. ")


class env_code:
    """A block whose exceptions are the env's. It must hold only the env's code, and reading what that gave.

    It is entered at every step, where `contextlib.contextmanager` would take too long.
    """

    def __init__(self, what: str = "") -> None:
        self._what = what

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, FAILURES) and not isinstance(error, MissingExtraError):
            cause = explain(error)
            raise EnvError(f"{self._what} failed with {cause}" if self._what else cause) from error


def close_env(env: Any) -> None:
    """Close an env. An exception there is only warned of, and not even an exit hides an earlier error."""
    unwinding = sys.exc_info()[1] is not None
    try:
        env.close()
    except FAILURES as error:
        message = f"closing an env failed with {explain(error)}; correct its close method"
        if isinstance(error, SystemExit) and not unwinding:
            raise EnvError(message) from error
        warn(message)


def is_finite_number(value: Any) -> TypeGuard[float]:
    """True and False do not count."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def check_count(name: str, value: object, least: int = 1) -> None:
    """Refuse what is not a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise UsageError(f"{name} is {value!r}; expected a whole number of at least {least}")
