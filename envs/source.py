"""Where envs come from: an id, a factory, or an env that the caller owns."""

import contextlib
import copy
import functools
import inspect
import json
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, TypeAlias

from gymnasium import Space
from gymnasium.vector import SyncVectorEnv, VectorEnv

from policyrunner.agents.contract.envs import joint_names_of
from policyrunner.agents.robots.description import facts_of
from policyrunner.envs import calls, emulators, ids
from policyrunner.envs.errors import EnvError, check_count, close_env, env_code
from policyrunner.envs.lanes.base import Lanes
from policyrunner.envs.lanes.growing import GrowingLanes
from policyrunner.envs.lanes.parallel import ParallelLanes, is_parallel
from policyrunner.envs.lanes.pool import PoolLanes, is_pool
from policyrunner.envs.lanes.single import LaneEnvs, SingleLanes
from policyrunner.envs.lanes.turns import TurnLanes, takes_turns
from policyrunner.envs.lanes.vector import VectorLanes
from policyrunner.envs.layers import attribute_by_env, layers
from policyrunner.envs.options import RunOptions
from policyrunner.envs.vectors import autoreset_mode, seeds_each_lane
from policyrunner.envs.wrapper_check import WrapperCheck

EnvLike: TypeAlias = Any  # an id, a factory, or an env of gymnasium, EnvPool or PettingZoo

DEFAULT_LANES = 32
_LAST_POOL_SEED = 2**31 - 1
_DISPLAYS = {"DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"}


class _Kind(Enum):
    SINGLE = auto()
    VECTOR = auto()
    POOL = auto()
    PARALLEL = auto()
    TURNS = auto()


@dataclass(frozen=True, kw_only=True)
class Training:
    """How a source follows what a checkpoint declares, for the record."""

    id: str  # as it is declared
    is_replaced: bool  # by an env of the user's
    given_kwargs: dict[str, Any]
    given_wrappers: list[str]
    wrappers: list[str]  # the declared ones and the user's, innermost first
    notes: list[str]


class EnvSource:
    """How to make envs, and what one of them showed when it was made for a look.

    Args:
        env: An id (`ID`, `module:ID`, `module:function`, `envpool:ID` or `pettingzoo:ID`), a factory, or
            an env, vector env, EnvPool or PettingZoo env, which stays the caller's to close.
        options: Their `env_kwargs`, `wrappers` and `atari` apply.

    Attributes:
        observation_space, action_space: Of one env. With several agents, those of the first.
        agent_spaces: For PettingZoo, each agent's observation and action space; otherwise None.
        owned: Whether envs are made here, and so closed here.
        simulator: The module that defines the env.
        step_limit: The env's own limit on an episode, if it declares one.
        needs_one_lane: Whether a wrapper's policy is a function that all envs share, and that may keep state.
        notes: Why episode seeds cannot hold, as far as is known before playing. See also `Episode.note`.
        wrapper_check: Which wrappers change the returns, likewise. See also `Episode.changes`.
        training: What a checkpoint had to say in making the envs, if anything.
    """

    def __init__(self, env: EnvLike, options: RunOptions | None = None) -> None:
        options = options or RunOptions()
        self._kwargs, self._wrappers = options.env_kwargs, options.wrappers
        self._origin = env
        self.training: Training | None = None
        self._registered_layers = 0  # how many wrappers came with the id
        self._pool_by_id = isinstance(env, str) and env.startswith(ids.ENVPOOL)
        self._atari = options.atari and not self._pool_by_id  # EnvPool's games come preprocessed
        self.owned = isinstance(env, str | type) or (callable(env) and not hasattr(env, "step"))
        self.name = env if isinstance(env, str) else calls.label(env) if self.owned else _name_of(env)
        if self._pool_by_id and "seed" in self._kwargs:
            raise EnvError(f"{self.name}: episodes get their seeds from --seed; drop the env argument")
        if self._pool_by_id:
            check_count("num_envs", self._kwargs.get("num_envs", 1))
        self.check_seeds(options.seeds)
        if self.owned:
            with self.sample() as sample:
                self._look_at(sample)
        elif self._kwargs or options.atari:
            raise EnvError(
                f"{self.name}: this env is already made; env_kwargs and atari need an id or a factory"
            )
        else:
            with self._named_errors("cannot wrap the env"):
                self._origin = self._wrap(self._checked(env))
            self._look_at(self._origin)

    @property
    def portable(self) -> bool:
        """Whether other processes can share the episodes. A factory's pools would all play the same ones."""
        return self.owned and (self._kind is not _Kind.POOL or self._pool_by_id)

    @property
    def reuses_envs(self) -> bool:
        """Whether episodes follow one another in the same envs, whatever is asked."""
        return not self.owned or self._kind is _Kind.VECTOR

    @property
    def is_single(self) -> bool:
        """Whether the envs are plain gymnasium ones: no vector, no pool, and one agent."""
        return self._kind is _Kind.SINGLE

    @property
    def recipe(self) -> tuple[Any, ...]:
        """The objects that envs are made from. A robot's factory is left out, as its facts say all."""
        return None if self.robot_facts else (self._origin, self._kwargs), self._wrappers

    def check_seeds(self, seeds: Sequence[int]) -> None:
        """Refuse seeds, given in rising order, that the env cannot take."""
        if self._pool_by_id and len(seeds) and seeds[-1] > _LAST_POOL_SEED:
            raise EnvError(
                f"{self.name}: seed {max(seeds[0], _LAST_POOL_SEED + 1)} is past EnvPool's last, "
                f"{_LAST_POOL_SEED}; start from a smaller one, such as --seed 0"
            )

    @property
    def env_kwargs(self) -> dict[str, Any]:
        """The arguments of the id or the factory."""
        return dict(self._kwargs)

    @property
    def training_notes(self) -> list[str]:
        """Where the envs are not just those that a checkpoint declares."""
        return self.training.notes if self.training else []

    def describe(self) -> dict[str, Any]:
        """How envs are made, as plain data. A checkpoint's own wrappers count as part of the policy."""
        kwargs = {key: _plain(value) for key, value in self._kwargs.items()}
        wrappers = self.training.given_wrappers if self.training else list(map(calls.label, self._wrappers))
        return {"name": self.name, "kwargs": kwargs, "wrappers": wrappers, "atari": self._atari}

    def describe_training(self) -> dict[str, Any]:
        """The entry of a result's provenance that says what a checkpoint declared; none for other models."""
        if (training := self.training) is None:
            return {}
        given = {key: _plain(value) for key, value in training.given_kwargs.items()}
        record = {"id": training.id, "replaced": training.is_replaced, "given_kwargs": given}
        return {"env_declared": record | {"wrappers": training.wrappers}}

    def make(self, **extra: Any) -> Any:
        """A new env, wrapped, for the caller to close. Only an `owned` source can make one."""
        with self._named_errors("cannot make the env"):
            env = self._make_bare({**self._kwargs, **extra})
        with self._named_errors("cannot wrap the env"), contextlib.ExitStack() as on_failure:
            on_failure.callback(close_env, env)
            env = self._wrap(ids.preprocess_atari(env) if self._atari else env)
            on_failure.pop_all()
        return env

    @contextlib.contextmanager
    def sample(self) -> Iterator[Any]:
        """An env to look at: the caller's, or one that is made for the block."""
        env = self._origin if not self.owned else self._make_pool([0]) if self._pool_by_id else self.make()
        try:
            yield env
        finally:
            if self.owned:
                close_env(env)

    def rendering(self, mode: str) -> "EnvSource":
        """This source with its envs made in a render mode."""
        if self.render_mode == mode:
            return self
        if not self.owned or not _takes_render_mode(self._origin):
            raise EnvError(
                f"{self.name}: to be seen this way, the env must be made with render_mode={mode!r}"
            )
        if mode == "human" and sys.platform == "linux" and not _DISPLAYS & os.environ.keys():
            raise EnvError("there is no display to open a window on; use --video FILE instead of --render")
        if not {mode, "rgb_array"} & {*self.metadata.get("render_modes", ())}:  # gymnasium can show arrays
            raise EnvError(f"{self.name}: the env draws no pictures; its render_modes lack {mode!r}")
        kwargs = {**self._kwargs, "render_mode": mode}
        options = RunOptions(env_kwargs=kwargs, wrappers=self._wrappers, atari=self._atari)
        source = EnvSource(self._origin, options)
        source.training = self.training
        return source

    def inside(self, wrapper: Callable[[Any], Any]) -> "EnvSource":
        """This source in one more wrapper, outside all others, which leaves the spaces as they are."""
        source = copy.copy(self)
        source._wrappers = [*self._wrappers, wrapper]
        if not self.owned:
            source._origin = wrapper(self._origin)
        if training := self.training:
            given, every = (
                [*each, calls.label(wrapper)] for each in (training.given_wrappers, training.wrappers)
            )
            source.training = replace(training, given_wrappers=given, wrappers=every)
        return source

    def open(self, episodes: int, options: RunOptions, *, masked: bool) -> Lanes:
        """Lanes for that many episodes. An env that comes ready-made brings its own number of them."""
        space, owned = self.observation_space, self.owned
        usual = self._kwargs.get("num_envs", DEFAULT_LANES) if self._pool_by_id else DEFAULT_LANES
        width = 1 if self.render_mode == "human" else min(episodes, options.lanes or usual)
        if self._pool_by_id:
            return PoolLanes(self._make_pool, width, space, masked=masked, owned=True)
        if self._kind is _Kind.POOL:
            the_pool: Callable[[], Any] = functools.cache(self.make) if owned else lambda: self._origin
            return PoolLanes(lambda _: the_pool(), self._num_envs, space, masked=masked, owned=owned)
        if type(self._origin) is SyncVectorEnv:  # its envs are at hand, and so are their unmerged infos
            return SingleLanes(LaneEnvs(list(self._origin.envs)), space, masked=masked)
        if self._kind is _Kind.VECTOR:
            return VectorLanes(self.make() if owned else self._origin, masked=masked, owned=owned)
        if owned:
            envs = LaneEnvs([None] * width, self.make, reuse=options.reuse_envs)
        else:
            envs = LaneEnvs([self._origin])
        if self._kind is _Kind.PARALLEL:
            return ParallelLanes(envs)
        if self._kind is _Kind.TURNS:
            return TurnLanes(envs)
        if self._is_emulated and not options.lanes:
            return GrowingLanes(envs, space, episodes, masked=masked)
        return SingleLanes(envs, space, masked=masked)

    def _make_bare(self, kwargs: dict[str, Any]) -> Any:
        if self._pool_by_id:
            return ids.make_pool(self._origin, **kwargs)
        if self._atari:
            ids.register_atari()
        if isinstance(self._origin, str):
            with emulators.kept():
                env = self._checked((ids.make_atari if self._atari else ids.make)(self._origin, **kwargs))
            if not self._registered_layers and (found := layers(env)) and ids.is_registered(self._origin):
                self._registered_layers = len(found)
            return env
        with emulators.kept(), env_code():
            env = self._origin(**kwargs)
        return self._checked(env)

    def _make_pool(self, seeds: list[int]) -> Any:
        return self.make(num_envs=len(seeds), batch_size=len(seeds), seed=seeds)

    def _wrap(self, env: Any) -> Any:
        for wrapper in self._wrappers:
            with env_code():
                env = wrapper(env)
            self._checked(env)
        return env

    def _checked(self, env: Any) -> Any:
        if hasattr(type(env), "env_method"):
            raise EnvError(
                "this is a Stable-Baselines3 VecEnv; pass an id, a factory or a gymnasium env, "
                "and any VecNormalize as normalize="
            )
        if not all(hasattr(env, name) for name in ("reset", "step", "close", "action_space")):
            raise EnvError(
                f"got {type(env).__name__} in place of an env; give an id such as 'CartPole-v1', "
                "an env, or a function that returns one"
            )
        return env

    @contextlib.contextmanager
    def _named_errors(self, what: str) -> Iterator[None]:
        try:
            yield
        except EnvError as error:
            raise EnvError(f"{self.name}: {what}: {error}") from error.__cause__

    def _look_at(self, env: Any) -> None:
        self.metadata: dict[str, Any] = dict(getattr(env, "metadata", None) or {})
        self.joint_names = joint_names_of(env)
        self.robot_facts = facts_of(env)
        self.render_mode: str | None = getattr(env, "render_mode", None)
        self.agent_spaces: dict[Any, tuple[Space[Any], Space[Any]]] | None = None
        self.notes: tuple[str, ...] = ()
        self._kind = _kind_of(env)
        self.needs_one_lane = self.is_single and any(attribute_by_env(env, "_needs_one_lane"))
        self._is_emulated = emulators.is_emulated(env)
        self._registration = ids.Registration(env)
        self.simulator = type(getattr(env, "unwrapped", env)).__module__
        with self._named_errors("cannot use the env"):
            self.step_limit = _step_limit(env)
            self.wrapper_check = WrapperCheck(self.name, env, self._registered_layers)
            if self._kind in (_Kind.PARALLEL, _Kind.TURNS):
                if not (names := list(getattr(env, "possible_agents", ()))):
                    raise EnvError("it lists no possible_agents; name there every agent that can appear")
                with env_code():
                    self.agent_spaces = {
                        name: (env.observation_space(name), env.action_space(name)) for name in names
                    }
                spaces = self.agent_spaces[names[0]]
            elif self._kind is _Kind.SINGLE:
                with env_code():
                    spaces = env.observation_space, env.action_space
            else:
                with env_code():
                    spaces = env.single_observation_space, env.single_action_space
                    self._num_envs: int = env.num_envs
                self._look_at_vector(env)
        self.observation_space: Space[Any] = spaces[0]
        self.action_space: Space[Any] = spaces[1]

    def _look_at_vector(self, env: Any) -> None:
        if self._kind is _Kind.VECTOR:
            autoreset_mode(env)  # to refuse an unknown one ahead of any play
        if self._kind is _Kind.POOL:
            config = env.unwrapped.config
            if env.unwrapped.is_async or config["max_num_players"] > 1:
                raise EnvError("a pool must be synchronous (no batch_size) and have one player in each env")
            self.step_limit = config["max_episode_steps"] if config["max_episode_steps"] < 2**31 - 1 else None
        if self._kind is _Kind.POOL and not self._pool_by_id:
            self.notes = (
                "a pool that is already made ignores seeds, so no episode can be rerun alone; "
                "give its id as 'envpool:ID' instead",
            )
        elif self._kind is _Kind.VECTOR and not seeds_each_lane(env):
            self.notes = (
                "this vector env cannot seed its episodes one by one, so they depend on its number of envs "
                "and none can be rerun alone; give an id, or a SyncVectorEnv or AsyncVectorEnv, instead",
            )


def _kind_of(env: Any) -> _Kind:
    if is_pool(getattr(env, "unwrapped", env)):
        return _Kind.POOL
    if isinstance(env, VectorEnv):
        return _Kind.VECTOR
    if takes_turns(env):
        return _Kind.TURNS
    return _Kind.PARALLEL if is_parallel(env) else _Kind.SINGLE


def _takes_render_mode(origin: Any) -> bool:
    if not inspect.isfunction(origin):
        return True  # an id or a class says why not when it is tried
    arguments = inspect.signature(origin).parameters.values()
    return any(each.name == "render_mode" or each.kind is each.VAR_KEYWORD for each in arguments)


def _step_limit(env: Any) -> int | None:
    """The limit that an env's spec declares, unless a longer one is in force.

    `make_vec` leaves the registered limit in its spec and its own argument among the spec's kwargs, and
    knows nothing of what wrappers do to the envs within.
    """
    spec = getattr(env, "spec", None)
    limit = getattr(spec, "kwargs", {}).get("max_episode_steps") or getattr(spec, "max_episode_steps", None)
    if not limit or limit < 0:
        return None
    unlimited = math.inf if _kind_of(env) is _Kind.VECTOR and seeds_each_lane(env) else limit
    longest = max(limit, *(each or unlimited for each in attribute_by_env(env, "_max_episode_steps")))
    return int(longest) if longest < math.inf else None


def _name_of(env: Any) -> str:
    name = getattr(getattr(env, "spec", None), "id", None) or type(getattr(env, "unwrapped", env)).__name__
    # PettingZoo calls the class of every game so.
    return str(getattr(env, "metadata", {}).get("name", name)) if name == "raw_env" else name


def _plain(value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return value.tolist() if hasattr(value, "tolist") else calls.shown(value)
