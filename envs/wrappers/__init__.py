"""Gymnasium wrappers that put a frozen policy inside an env, or disturb what a policy sees and does.

Those of the first kind are in `vector` too, for vector envs.

A wrapper's `policy` is a model, a ready `Agent`, "random" or a function. Its `**options` are those of
`Agent`: `backend`, `normalize`, `contract` and `deterministic`.
"""

from policyrunner.envs.wrappers import vector
from policyrunner.envs.wrappers.frozen import Advice, Command, Partner, Residual
from policyrunner.envs.wrappers.history import History
from policyrunner.envs.wrappers.perturbations import (
    ActionNoise,
    HeldFeature,
    ObservationDelay,
    ObservationNoise,
)
from policyrunner.envs.wrappers.single_agent import SingleAgentEnv
from policyrunner.envs.wrappers.single_host import SingleHost
from policyrunner.envs.wrappers.time_left import TimeLeft

__all__ = [
    "ActionNoise",
    "AdvicePolicy",
    "CommandPolicy",
    "HeldFeature",
    "ObservationDelay",
    "ObservationHistory",
    "ObservationNoise",
    "PartnerPolicy",
    "ResidualPolicy",
    "SingleAgentEnv",
    "TimeFeature",
    "vector",
]


class PartnerPolicy(Partner, SingleHost):
    """A frozen policy supplies some entries of a Dict or Tuple action, and the caller the rest.

    >>> env = PartnerPolicy(env, "goalie.onnx", keys="goalie", observe="goalie_view")  # doctest: +SKIP
    """


class CommandPolicy(Command, SingleHost):
    """The caller's action is a command, which a frozen policy carries out for some steps.

    >>> env = CommandPolicy(env, "walk.onnx", command_space=Box(-1, 1, (3,)), steps=10)  # doctest: +SKIP
    """


class ResidualPolicy(Residual, SingleHost):
    """The caller's action, from -1 to 1, is scaled and added to a frozen policy's.

    >>> env = ResidualPolicy(gym.make("Pendulum-v1"), "pendulum.onnx", scale=0.5)  # doctest: +SKIP
    """


class AdvicePolicy(Advice, SingleHost):
    """With each observation, `info` says what a frozen policy would do.

    >>> obs, info = AdvicePolicy(gym.make("CartPole-v1"), "cartpole.onnx").reset()  # doctest: +SKIP
    >>> info["policy_action"]  # doctest: +SKIP
    """


class ObservationHistory(History, SingleHost):
    """The last few observations, in the order and layout, and with the fill, that a policy was trained on.

    >>> ObservationHistory(env, 4, order="oldest_first", layout="last_axis", fill="zeros")  # doctest: +SKIP
    """


class TimeFeature(TimeLeft, SingleHost):
    """One more entry in the observation, which falls from 1 to 0 over the time limit.

    >>> TimeFeature(gym.make("Pendulum-v1")).observation_space.shape  # doctest: +SKIP
    (4,)
    """
