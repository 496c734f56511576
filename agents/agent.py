"""A policy that takes observations and gives actions."""

import copy
import hashlib
import json
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from gymnasium.vector.utils import create_empty_array

from policyrunner.agents.acting import arguments
from policyrunner.agents.acting.binding import DecisionBinding
from policyrunner.agents.acting.config import AgentConfig
from policyrunner.agents.acting.paired import binding_for
from policyrunner.agents.acting.state import CarriedMemory, MemoryTable, NoiseStreams, Stream
from policyrunner.agents.contract import Contract
from policyrunner.agents.contract.settings import ContractLike
from policyrunner.agents.decision import takes_mask
from policyrunner.agents.decision.outputs import output_names
from policyrunner.agents.normalization import Normalization
from policyrunner.agents.spaces import Space
from policyrunner.policies.backends.registry import BackendLike
from policyrunner.policies.policy import ModelLike, Policy
from policyrunner.tensors import Array
from policyrunner.tensors.errors import UsageError


@dataclass(frozen=True)
class AgentState:
    """One agent at one moment: its memory by the model's input, and its noise stream if it has its own."""

    memory: dict[str, Array]
    noise: Stream | None = None

    def __repr__(self) -> str:
        return f"<AgentState with memory {list(self.memory)}{'' if self.noise is None else ' and noise'}>"


class Agent:
    """Drives a policy: raw observations in, members of the action space out.

    The spaces come from `env` (an env, a vector env or an id), from the two arguments, or from the file
    where it says enough. `normalize` gives observation statistics. `contract` overrides what is inferred:
    a `Contract`, a TOML file, a mapping, "key=value", or a list of those. `seed` is for sampling, which
    takes `deterministic=False`.

        agent = pr.Agent("ppo.onnx", env)
        action = agent.act(obs)
        actions = agent.act_batch(many, ids=names)

    An agent serves one thread at a time. `copy.copy` gives another at little cost, as nothing is recompiled.
    """

    def __init__(
        self,
        policy: ModelLike,
        env: Any = None,
        *,
        observation_space: Space | None = None,
        action_space: Space | None = None,
        backend: BackendLike | None = None,
        normalize: object = None,
        contract: ContractLike = None,
        deterministic: bool = True,
        seed: int = 0,
    ) -> None:
        noise, spaces = NoiseStreams(seed), (observation_space, action_space)
        config = AgentConfig(policy, env, spaces, backend, normalize, contract, deterministic)
        self.__setstate__((config, MemoryTable(config.compiled(masked=False)[0].states), noise))

    def __getstate__(self) -> tuple[AgentConfig, MemoryTable, NoiseStreams]:
        return self._config, self._memory, self._noise

    def __setstate__(self, state: tuple[AgentConfig, MemoryTable, NoiseStreams]) -> None:
        self._config, self._memory, self._noise = state
        self._takes_mask = takes_mask(self._config.contract)
        self._bindings: dict[tuple[bool, bool, bool], DecisionBinding] = {}
        self._single = self._binding(self._config, masked=False, batched=False)
        self._last: DecisionBinding | None = None

    def __copy__(self) -> "Agent":
        return copy.deepcopy(self)

    def __repr__(self) -> str:
        mode = "deterministic" if self.deterministic else "stochastic"
        return f"<Agent {self.policy.name!r}, {mode}, on {self.backend}>"

    def prepare(self) -> None:
        """Compile now all that any later call could need, so that none stalls.

        That is the graph for masks, and those for the mode that only `predict` can ask for. Copies are
        prepared too, and a pickle prepares itself as it is loaded.
        """
        for config, masked in self._config.prepare():
            for batched in (False, True):
                self._binding(config, masked=masked, batched=batched)

    def with_outputs(self, names: bool | str | Iterable[str] = True) -> "Agent":
        """A new agent that acts alike, and holds these outputs of the model in `outputs` after each call.

        True stands for all that can be had, with those of a Stable-Baselines3 critic. Its memory starts
        empty, and its noise goes on from this agent's.
        """
        config = self._config.keeping(None if names is True else output_names(names or (), "outputs"))
        agent = object.__new__(Agent)
        memory = MemoryTable(config.compiled(masked=False)[0].states)
        agent.__setstate__((config, memory, copy.deepcopy(self._noise)))
        return agent

    def act(self, obs: Any, mask: Any = None) -> Any:
        """The action for one observation. `mask` flags the allowed choices. Memory is kept under the id 0."""
        binding = self._single if mask is None else self._binding(self._config, masked=True, batched=False)
        self._last = binding
        return binding.decide(obs, mask, None, self._memory)

    def act_batch(self, obs: Any, ids: Iterable[Hashable] | None = None, masks: Any = None) -> Any:
        """The actions of any number of agents, each as if it were driven alone.

        Observations and actions are batched as in gymnasium's vector envs; a list of single observations
        works too. Memory and noise follow `ids`, which default to 0, 1, 2 and so on.
        """
        binding = self._binding(self._config, masked=masks is not None, batched=True)
        return self._finish(binding, binding.decide(obs, masks, ids, self._memory))

    def predict(
        self,
        observation: Any,
        state: Sequence[Array] | None = None,
        episode_start: Any = None,
        deterministic: bool | None = None,
        action_masks: Any = None,
    ) -> tuple[Any, tuple[Array, ...] | None]:
        """Stable-Baselines3's protocol: `(actions, state)` for one observation or a batch.

        Memory travels in `state`, and is cleared where `episode_start` is set; the agent's own is left
        alone. `deterministic` defaults to the agent's mode.
        """
        config = self._config if deterministic is None else self._config.in_mode(bool(deterministic))
        batched = self._single.is_batch(observation)
        binding = self._binding(config, masked=action_masks is not None, batched=batched)
        memory = CarriedMemory(state, episode_start)
        actions = binding.decide(observation, action_masks, None, memory)
        return self._finish(binding, actions), memory.following

    def reset(self, ids: Iterable[Hashable] | None = None, seeds: Iterable[int | None] | None = None) -> None:
        """Forget these agents, or all. Call it when an episode ends or an agent leaves.

        `seeds` starts a noise stream for each id (by default 0, 1, 2 and so on), which makes that agent's
        samples independent of all others. Agents without one share the stream of the constructor's `seed`.
        """
        named = None if ids is None else arguments.id_list(ids)
        if seeds is None:
            self._noise.forget(named)
        else:
            self._noise.start(named, seeds)
        self._memory.forget(named)

    def get_state(self, id: Hashable = 0) -> AgentState:
        """A snapshot of one agent, for `set_state`. It can be pickled."""
        (id,) = arguments.id_list([id])
        return AgentState(self._memory.get(id), copy.deepcopy(self._noise.own.get(id)))

    def set_state(self, id: Hashable, state: AgentState) -> None:
        """Put an agent where `get_state` found it or another, in this `Agent` or one of the same policy."""
        if not isinstance(state, AgentState):
            raise UsageError(f"state: got a {type(state).__name__}; give what get_state returned")
        (id,) = arguments.id_list([id])
        self._memory.set(id, state.memory)
        self._noise.forget([id])
        if state.noise is not None:
            self._noise.own[id] = copy.deepcopy(state.noise)

    def _binding(self, config: AgentConfig, *, masked: bool, batched: bool) -> DecisionBinding:
        if (binding := self._bindings.get(key := (config.deterministic, masked, batched))) is None:
            if masked and not self._takes_mask:
                why = "mask.use is false" if self.contract.mask.use is False else "the action is continuous"
                raise UsageError(f"{self.policy.name}: no mask applies, as {why}; leave the mask out")
            binding = binding_for(config, self._noise, masked=masked, batched=batched)
            self._bindings[key] = binding
        return binding

    def _finish(self, binding: DecisionBinding, actions: Any) -> Any:
        """Note whose rows `clipped` reads, and give an empty batch its empty actions."""
        self._last = None if actions is None else binding
        return create_empty_array(self.action_space, 0) if actions is None else actions

    @property
    def policy(self) -> Policy:
        """The model that it drives."""
        return self._config.policy

    @property
    def contract(self) -> Contract:
        """How the model is driven, with the reasons. It is a copy: pass changes to a new `Agent`."""
        return Contract().overridden(self._config.contract)

    @property
    def observation_space(self) -> Space:
        """What `act` takes: as given, or as derived from the file."""
        return self._config.observation_space

    @property
    def action_space(self) -> Space:
        """What `act` gives: as given, or as derived from the file."""
        return self._config.action_space

    @property
    def backend(self) -> str:
        """Who runs the decision graph, such as "native" or "onnxruntime+native"."""
        return self._config.plain.compiled(masked=False)[1].backend

    @property
    def deterministic(self) -> bool:
        """Whether it takes the mode rather than samples."""
        return self._config.deterministic

    @property
    def normalization(self) -> Normalization | None:
        """The statistics that are applied to observations."""
        return self._config.normalization

    @property
    def takes_mask(self) -> bool:
        """Whether masks apply: the action has discrete parts, and the contract does not switch masks off."""
        return self._takes_mask

    @property
    def clipped(self) -> Array | None:
        """Which numbers of the last call's actions were clipped, a row per agent; None if none can be."""
        return self._last.clipped(self._last.rows) if self._last else self._single.clipped(0)

    @property
    def outputs(self) -> dict[str, Array]:
        """What `with_outputs` asked for, by name, as of the last call: copies, with a row per agent."""
        binding, rows = (self._last, self._last.rows) if self._last else (self._single, 0)
        return {name: kept[:rows].copy() for name, kept in zip(self._config.keep, binding.kept, strict=True)}

    @property
    def fingerprint(self) -> str:
        """A hash of model, contract, statistics and mode: equal ones decide alike on one backend and machine.

        The backend is no part of it. Backends round differently, which can tip a close choice.
        """
        statistics = self.normalization.sha256 if self.normalization else None
        importing = self.policy.options.importing
        model = self.policy.sha256, importing.weights, importing.activations
        parts = [model, self._config.contract.settings(), statistics, self.deterministic]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
