"""The spec from which gymnasium makes an env like the one that was played."""

import dataclasses
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from policyrunner.envs.errors import EnvError, close_env, env_code
from policyrunner.envs.source import EnvSource

_OF_VECTORS = ("num_envs", "vectorization_mode")  # what `make_vec` notes among an env's own arguments


def spec_of(source: EnvSource) -> EnvSpec:
    """One that has been tried by way of JSON. An `EnvError` says why there is none."""
    with source.sample() as env:
        spec = _declared(env)
    if entry := gym.registry.get(spec.id):  # we play without these two checks, which are no part of the env
        spec = dataclasses.replace(
            spec, disable_env_checker=entry.disable_env_checker, order_enforce=entry.order_enforce
        )
    with env_code("making it from its spec"):
        made = gym.make(EnvSpec.from_json(spec.to_json()))
    close_env(made)
    if (made.observation_space, made.action_space) != (source.observation_space, source.action_space):
        raise EnvError("its spec makes an env with other spaces")
    return spec


def _declared(env: Any) -> EnvSpec:
    with env_code("reading its spec"):
        is_many = isinstance(env, SyncVectorEnv | AsyncVectorEnv)
        spec, *others = env.get_attr("spec") if is_many else [getattr(env, "spec", None)]
        is_shared = all(other == spec for other in others)
    if not isinstance(spec, EnvSpec):
        raise EnvError("it has no spec, as only envs from gym.make have")
    if isinstance(env, gym.Env):
        return spec
    if not is_shared or env.unwrapped is not env:
        raise EnvError("no spec describes a vector env that is wrapped, or whose envs differ")
    kwargs = {key: value for key, value in spec.kwargs.items() if key not in _OF_VECTORS}
    limit = kwargs.pop("max_episode_steps", spec.max_episode_steps)  # an env's own vector form takes it so
    return dataclasses.replace(spec, kwargs=kwargs, max_episode_steps=limit)
