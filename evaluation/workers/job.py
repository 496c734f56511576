"""What to play: everything about an evaluation but its seeds."""

import contextlib
import copy
import importlib.metadata
import platform
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from policyrunner import __version__
from policyrunner.agents.agent import Agent
from policyrunner.agents.errors import MismatchError
from policyrunner.agents.spaces import Space, leaves
from policyrunner.envs.loop import check_count
from policyrunner.envs.rollout import Episode, play
from policyrunner.envs.source import EnvSource
from policyrunner.policies.policy import ModelLike
from policyrunner.tensors.errors import UsageError

# Those whose release can change a return.
_PACKAGES = (
    "numpy",
    "onnxruntime",
    "llvmlite",
    "gymnasium",
    "mujoco",
    "box2d",
    "ale-py",
    "envpool",
    "pettingzoo",
)


@dataclass(frozen=True, eq=False)
class Job:
    """An agent, a source of envs, and how to step them.

    Under cloudpickle it carries the model, the contract and the statistics, and so needs no file where it
    lands. An episode depends only on the job and its seed, never on which others are played beside it.
    """

    agent: Agent
    source: EnvSource
    lanes: int | None = None
    max_steps: int | None = None
    reuse_envs: bool = False
    info_keys: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name, value in (("lanes", self.lanes), ("max_steps", self.max_steps)):
            if value is not None:
                check_count(name, value)
        keys = self.info_keys
        if not isinstance(keys, list | tuple) or not all(isinstance(key, str) for key in keys):
            raise UsageError(f"info_keys is {keys!r}; expected a list of names, such as ['x_position']")

    @classmethod
    def build(
        cls,
        policy: ModelLike | Agent,
        source: EnvSource,
        *,
        backend: Any = None,
        normalize: Any = None,
        contract: Any = None,
        deterministic: bool | None = None,
        **stepping: Any,
    ) -> Self:
        """Fit a policy to the source's spaces, or take an agent that is ready. `stepping` sets the fields."""
        if isinstance(policy, Agent):
            mode = None if deterministic == policy.deterministic else deterministic
            _check_ready(
                policy, source, backend=backend, normalize=normalize, contract=contract, deterministic=mode
            )
            return cls(copy.copy(policy), source, **stepping)  # the caller's agent keeps its memory
        agent = Agent(
            policy,
            source,
            backend=backend,
            normalize=normalize,
            contract=contract,
            deterministic=True if deterministic is None else deterministic,
        )
        return cls(agent, source, **stepping)

    def play(self, seeds: Sequence[int]) -> Iterator[Episode]:
        """Play an episode for each seed in this process, and yield each as it finishes."""
        return play(
            self.agent,
            self.source,
            seeds,
            lanes=self.lanes,
            max_steps=self.max_steps,
            reuse_envs=self.reuse_envs,
            info_keys=self.info_keys,
        )

    def provenance(self) -> dict[str, Any]:
        """All that decides the returns, as plain data. Lanes and workers do not."""
        agent, policy = self.agent, self.agent.policy
        return {
            "model": policy.name,
            "model_path": policy.path and str(policy.path),
            "model_sha256": policy.sha256,
            "fingerprint": agent.fingerprint,
            "contract": agent.contract.to_dict(),
            "normalized": agent.normalization is not None,
            "deterministic": agent.deterministic,
            "backend": agent.backend,
            "env": self.source.name,
            "env_settings": self.source.describe(),
            "max_steps": self.max_steps,
            "reuse_envs": self.reuse_envs,
            "versions": _versions(),
        }

    def notes(self) -> list[str]:
        """Why the episodes might not repeat."""
        reused = "envs were reused: if they remember earlier episodes, returns depend on lanes and workers"
        return [*self.source.notes, *([reused] if self.reuse_envs else [])]


def _check_ready(agent: Agent, source: EnvSource, **settled: Any) -> None:
    if given := [name for name, value in settled.items() if value is not None]:
        raise UsageError(f"a ready Agent has settled {' and '.join(given)}; pass that to Agent(...) instead")
    problems = []
    # The bounds of an observation change no decision, but those of an action do.
    if _shapes(agent.observation_space) != _shapes(source.observation_space):
        problems.append(f"the agent observes {agent.observation_space}, the env {source.observation_space}")
    if agent.action_space != source.action_space:
        problems.append(f"the agent acts in {agent.action_space}, the env in {source.action_space}")
    if problems:
        remedy = "build it with Agent(model, env)"
        raise MismatchError(
            f"{agent.policy.name} in {source.name}", (f"{text}; {remedy}" for text in problems)
        )


def _shapes(space: Space) -> dict[str, object]:
    return {key: leaf.shape for key, leaf in leaves(space).items()}


def _versions() -> dict[str, str]:
    found = {"policyrunner": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found
