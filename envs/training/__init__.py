"""The env that a checkpoint was trained in: made as it declares, or the user's inside its wrappers."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import gymnasium as gym

from policyrunner.agents.acting.config import policy_for
from policyrunner.agents.agent import Agent
from policyrunner.envs import calls
from policyrunner.envs.baselines import Baseline, as_baseline
from policyrunner.envs.errors import EnvError
from policyrunner.envs.options import RunOptions
from policyrunner.envs.source import EnvLike, EnvSource, Training
from policyrunner.envs.training import retired
from policyrunner.envs.training.declared import Declared, Shapes, declared_by
from policyrunner.envs.training.images import ChannelsFirst
from policyrunner.envs.training.robots import is_robot, read_once, robot_source
from policyrunner.envs.training.table import known
from policyrunner.envs.training.wrappers import Atari, Known
from policyrunner.policies.policy import Policy
from policyrunner.policies.readers.facts import Step
from policyrunner.tensors.errors import warn

_MOST_WRAPPERS = 32
_ONLOOKERS = {
    "Monitor",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "TimeLimit",
    "OrderEnforcing",
    "PassiveEnvChecker",
}
_GIVE_ENV = "give one with --env ID (env= in Python)"


def loaded(policy: Any, options: RunOptions) -> Any:
    """A `Policy` or a `Baseline`, so that it is read once. A ready agent, or a map, stays as it is."""
    if isinstance(policy, Agent | Mapping):
        return policy
    if baseline := as_baseline(policy):
        if baseline.function is not None and options.normalize is not None:
            warn(f"{baseline.name}: statistics apply only to models; a function sees raw observations")
        return baseline
    return policy_for(policy, options.backend, options.contract)


def source_for(policy: Any, env: EnvLike, options: RunOptions) -> EnvSource:
    """Where a `loaded` policy plays: in `env`, or if that is None, in the env that it declares."""
    if is_robot(env):
        return robot_source(policy, env, options)
    if (declared := declared_by(policy)) is None:
        if env is None:
            raise EnvError(f"{_name(policy)} does not say which env it was trained in; {_GIVE_ENV}")
        return EnvSource(env, options)
    try:
        return _Maker(declared, env, options).source()
    except EnvError as error:
        raise EnvError(f"{_name(policy)}: {error}") from error.__cause__


def source_beside(baseline: Baseline, model: Any, env: EnvLike, options: RunOptions) -> EnvSource | None:
    """Where a baseline plays if it takes its env from a `loaded` model; None if it does not.

    A robot has its gains from the model. Where no env is given, random play gets a checkpoint's task.
    """
    if is_robot(env):
        return robot_source(model, env, options)
    if env is not None or baseline.function is not None or (declared := declared_by(model)) is None:
        return None
    source, steps = source_for(model, None, options), map(known, declared.env.wrappers)
    if options.wrappers or options.atari or any(step is None or step.changes_play for step in steps):
        return source
    # Without the checkpoint's wrappers, a command can name the env.
    return EnvSource(source.name, replace(options, env_kwargs=source.env_kwargs))


def source_if_any(
    policy: Policy, env: EnvLike, options: RunOptions, tell: Callable[[str], object] = warn
) -> EnvSource | None:
    """`source_for`, for work that can do without an env. `tell` hears why a declared one is not made."""
    if env is not None or options.changes_env:
        return source_for(policy, env, options)
    try:
        return source_for(policy, env, options) if declared_by(policy) else None
    except EnvError as error:
        tell(f"no env was used: {str(error).removeprefix(f'{policy.name}: ')}")
        return None


def sources_for(policies: Sequence[Any], env: EnvLike, options: RunOptions) -> list[EnvSource]:
    """One env for several `loaded` policies, inside the wrappers that each declares."""
    env = read_once(env)
    models = {i: each for i, each in enumerate(policies) if not isinstance(each, Baseline)}
    hosts = {i: each for i, each in models.items() if is_robot(env) or declared_by(each)}
    own = {i: source_for(each, env, options) for i, each in hosts.items()}
    made = {i: (source.name, source.env_kwargs) for i, source in own.items()}
    for i in sorted({*range(len(policies))} - {*models}) if hosts else ():
        if beside := source_beside(policies[i], hosts[min(hosts)], env, options):
            own[i] = beside
    if is_robot(env):
        return [own.get(i) or robot_source(each, env, options) for i, each in enumerate(policies)]
    if env is None:
        if not made:
            raise EnvError(f"none of the policies says which env it was trained in; {_GIVE_ENV}")
        first = min(made)
        env, options = made[first][0], replace(options, env_kwargs=made[first][1])
        if other := next((i for i in made if calls.shown(made[i]) != calls.shown(made[first])), None):
            ours, theirs = (f"{_name(policies[i])} in {Step(*made[i])}" for i in (first, other))
            raise EnvError(
                f"returns from different envs cannot be compared: {ours}, but {theirs}; "
                "choose one for all with --env ID (env= in Python)"
            )
    plain = EnvSource(env, options) if len(own) < len(policies) else None
    return [source for i in range(len(policies)) if (source := own.get(i, plain))]


def _name(policy: Any) -> str:
    policy = policy.policy if isinstance(policy, Agent) else policy
    return policy.name if isinstance(policy, Policy | Baseline) else "a map of policies"


class _Maker:
    """Settles the env, then its arguments, then its wrappers, and notes what a reader should know."""

    def __init__(self, declared: Declared, env: EnvLike, options: RunOptions) -> None:
        self.declared, self.given, self.options = declared, env, options
        self.notes: list[str] = []
        trained = declared.env
        if len(trained.wrappers) > _MOST_WRAPPERS:
            raise EnvError(f"it declares over {_MOST_WRAPPERS} wrappers; check the checkpoint")
        implied = retired.implied_wrappers(trained.id, felt_forces=declared.felt_forces)
        self.steps: list[Known | Step] = [*implied, *(known(step) or step for step in trained.wrappers)]
        self.is_atari = any(isinstance(step, Atari) for step in self.steps)

    def source(self) -> EnvSource:
        env, kwargs = self._env()
        options = replace(self.options, env_kwargs=kwargs, atari=self.options.atari and not self.is_atari)
        if source := self._already_wrapped(env, options):
            steps = ", ".join(map(str, self.steps))
            self.notes.append(f"the env as given has the policy's observations, so {steps} was not added")
            wrappers = options.wrappers
        else:
            source = EnvSource(env, replace(options, wrappers=(wrappers := self._wrappers())))
        source.training = Training(
            id=self.declared.env.id,
            is_replaced=self.given is not None,
            given_kwargs=dict(self.options.env_kwargs),
            given_wrappers=[calls.label(wrapper) for wrapper in options.wrappers],
            wrappers=[str(each) if isinstance(each, Known) else calls.label(each) for each in wrappers],
            notes=self.notes,
        )
        return source

    def _env(self) -> tuple[EnvLike, dict[str, Any]]:
        trained, given = self.declared.env, self.options.env_kwargs
        if self.given is None:
            if not retired.is_plain(trained.id):
                raise EnvError(
                    f"its env {trained.id[:200]!r} is no plain id, and we import nothing that a file names; "
                    "if you trust it, give it yourself with --env (env= in Python)"
                )
            env, kwargs = trained.id, self.declared.trusted_kwargs(given)
        else:
            env, kwargs = self.given, dict(given)
            if dropped := {key: value for key, value in self.declared.kwargs.items() if key not in given}:
                self.notes.append(
                    f"it was trained in {Step(trained.id, dropped)}, but an env that is given takes only "
                    "the arguments that are given with it (--env-kwarg)"
                )
        if not retired.is_plain(env):
            return env, kwargs
        found = retired.today(env, felt_forces=self.declared.felt_forces, is_atari=self.is_atari)
        if found.is_successor:
            self.notes.append(
                f"{env} is retired, so {Step(found.id, found.kwargs)} is played; "
                "its returns may differ from those of training"
            )
        spec = gym.registry.get(found.id)
        if "NoFrameskip-" in trained.id and spec and spec.kwargs.get("frameskip", 1) != 1:
            kwargs = {"frameskip": 1} | kwargs  # or the wrappers' skip would come on top of the game's
        return found.id, dict(sorted((found.kwargs | kwargs).items()))

    def _already_wrapped(self, env: EnvLike, options: RunOptions) -> EnvSource | None:
        """The env as the user gives it, if that has the policy's observations, and not by chance."""
        stands_in = options.wrappers and any(isinstance(step, Step) for step in self.steps)
        if not self.steps or stands_in or (self.given is None and not options.wrappers):
            return None
        with contextlib.suppress(EnvError):  # the user's wrappers may need the declared ones under them
            source = EnvSource(env, options)
            shows = any(isinstance(step, Known) and step.reshapes for step in self.steps)
            by_hand = not options.wrappers and source.wrapper_check.names - _ONLOOKERS
            if (shows or by_hand) and self.declared.is_given_by(source.observation_space):
                return source
        return None

    def _wrappers(self) -> list[Callable[[Any], Any]]:
        """Innermost first. The user's stand in, in order, for those that we lack; or else they go on top."""
        given = list(self.options.wrappers)
        unknown = [step for step in self.steps if isinstance(step, Step)]
        if len(given) < len(unknown):
            raise EnvError(
                f"it was trained inside {', '.join(repr(str(step)[:200]) for step in unknown)}, which we do "
                "not know and never import; give each, innermost first, with --wrapper 'MODULE:CLASS(K=V)' "
                "(wrappers= in Python), or --wrapper gymnasium:Wrapper for one that only served learning"
            )
        wrappers: list[Callable[[Any], Any]] = []
        for step in self.steps:
            if isinstance(step, Known):
                wrappers.append(step)
            else:
                count = len(given) if step is unknown[-1] else 1
                wrappers, given = wrappers + given[:count], given[count:]
        images: Shapes = {
            key: shape for key, shape in (self.declared.shapes or {}).items() if len(shape) == 3
        }
        return [*wrappers, *given, *([ChannelsFirst(images)] if images else [])]
