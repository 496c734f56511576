"""What an agent is made from, settled once: the policy, its contract, the statistics and the mode."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import structs

from policyrunner.agents.contract import Contract
from policyrunner.agents.contract.envs import contract_of, looked_at
from policyrunner.agents.contract.settings import ContractLike, own_contract, read_overrides
from policyrunner.agents.decision import Decision, build_decision, takes_mask
from policyrunner.agents.decision.outputs import obstacles
from policyrunner.agents.errors import ContractError, MismatchError
from policyrunner.agents.inference import infer
from policyrunner.agents.normalization.files import statistics_for
from policyrunner.agents.robots.description import facts_of
from policyrunner.agents.robots.mjcf import is_mjcf
from policyrunner.agents.robots.sensing import outline_of
from policyrunner.agents.robots.settling import with_settings
from policyrunner.agents.robots.terms import network_side
from policyrunner.agents.spaces import Space
from policyrunner.policies.backends.registry import BackendLike
from policyrunner.policies.errors import OwnNetworkError
from policyrunner.policies.policy import ModelLike, Policy, as_policy
from policyrunner.policies.readers.facts import Network
from policyrunner.policies.runtime.executable import Executable
from policyrunner.tensors.errors import UsageError, diverting_warnings, warn

_REFUSALS = (ContractError, MismatchError)  # of a mode or a mask, before anything is compiled


def policy_for(model: ModelLike, backend: BackendLike | None, settings: ContractLike) -> Policy:
    """The policy that an agent with these settings drives: those under `network` go to the file's reader."""
    return as_policy(model, backend, read_overrides(settings).network)


def policies_for(
    models: Iterable[ModelLike], backend: BackendLike | None, settings: ContractLike
) -> list[tuple[Policy, ContractLike]]:
    """Several policies, each with its share of the settings: `network` goes to those that leave it open."""
    found: list[tuple[Policy, ContractLike]] = []
    refusals = []
    for model in models:
        try:
            found.append((policy_for(model, backend, settings), settings))
        except OwnNetworkError as error:
            refusals.append(error)
            rest = structs.replace(read_overrides(settings), network=Network())
            found.append((as_policy(model, backend), rest))
    if refusals and len(refusals) == len(found):
        raise refusals[0]
    return found


class AgentConfig:
    """All that decisions depend on. Copies of an agent share it, and with it whatever has been compiled.

    It takes `Agent`'s arguments. What it has to assume is told through warnings.
    """

    def __init__(
        self,
        model: ModelLike,
        env: Any,
        spaces: tuple[Space | None, Space | None],
        backend: BackendLike | None,
        normalize: object,
        settings: ContractLike,
        deterministic: bool,
        keep: Sequence[str] = (),
    ) -> None:
        by_user = read_overrides(settings)
        self.policy = as_policy(model, backend, by_user.network)
        statistics = statistics_for(self.policy, normalize)
        with looked_at(outline_of(env, self.policy, by_user) if is_mjcf(env) else env) as seen:
            of_env, self.robot_facts = contract_of(seen, *spaces), facts_of(seen)
        network = with_settings(self.policy, self.robot_facts, by_user).network
        self.policy = as_policy(self.policy, None, network)
        self.deterministic = bool(deterministic)
        self.keep = keep  # outputs of the model that are given too
        self.overrides = Contract(joints=of_env.joints).overridden(by_user)
        self.contract = contract = infer(
            self.policy,
            of_env.observation_space,
            of_env.action_space,
            overrides=self.overrides,
            normalize=statistics,
            deterministic=self.deterministic,
            robot=self.robot_facts,
        )
        assert contract.observation_space is not None
        assert contract.action_space is not None
        self.observation_space = contract.observation_space
        self.action_space = contract.action_space
        self.normalization = statistics if statistics and statistics.inputs(network_side(contract)) else None
        self._graph = self.policy, contract  # what is compiled, which may have a checkpoint's critic too
        self._plain: AgentConfig | None = None
        self.warned: set[str] = set()
        self._compiled: dict[bool, tuple[Decision, Executable]] = {}
        self._other_mode: AgentConfig | None = None
        self._held_warnings: list[str] = []  # about the other mode
        self._is_prepared = False

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_compiled": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if self._is_prepared:
            self.prepare()

    def __deepcopy__(self, memo: object) -> "AgentConfig":
        return self

    def compiled(self, masked: bool) -> tuple[Decision, Executable]:
        """The graph with or without a mask input, compiled on first use."""
        if masked not in self._compiled:
            decision = build_decision(
                *self._graph,
                self.normalization,
                deterministic=self.deterministic,
                masked=masked,
                keep=self.keep,
            )
            self._compiled[masked] = decision, self.policy.compile_rows(decision.model)
        return self._compiled[masked]

    @property
    def plain(self) -> "AgentConfig":
        """The config that `keeping` began from, or this one."""
        return self._plain or self

    def keeping(self, names: Sequence[str] | None) -> "AgentConfig":
        """The config whose graph also gives these outputs of the model, or with None all that it can."""
        graph = self._graph
        if names is None or not {*names} <= {spec.name for spec in graph[0].outputs}:
            graph = self._with_critic()
        found = obstacles(*graph)
        choices = [name for name, why in found.items() if why is None]
        for name in names or ():
            if name not in found:
                raise UsageError(f"{self.policy.name} has no output {name!r}; choose from {choices}")
            if found[name]:
                raise UsageError(f"{self.policy.name}: cannot give the output {name!r}: {found[name]}")
        twin = object.__new__(AgentConfig)  # a copy would compile the old graphs again, if they were prepared
        twin.__dict__.update(self.__getstate__(), _graph=graph, _other_mode=None, _is_prepared=False)
        twin._plain = self.plain
        twin.keep = choices if names is None else names
        return twin

    def _with_critic(self) -> tuple[Policy, Contract]:
        """The same contract serves, once it has the critic's own memory."""
        policy, contract = self._graph
        if (source := policy.source.with_critic()) is policy.source:
            return self._graph
        policy = Policy(source, policy.options)
        return policy, structs.replace(contract, inputs=own_contract(policy).inputs | contract.inputs)

    def in_mode(self, deterministic: bool) -> "AgentConfig":
        """The config for either mode. The other is inferred anew, as it may read other outputs."""
        if deterministic == self.deterministic:
            return self
        while self._held_warnings:
            warn(self._held_warnings.pop(0))
        return self._other()

    def prepare(self) -> list[tuple["AgentConfig", bool]]:
        """Compile every graph that a call can ask for; give the mode of each, and whether it is masked.

        Few callers ever use the other mode, so its warnings and any refusal are left to the call that does.
        """
        modes = [self]
        with diverting_warnings(self._held_warnings.append), contextlib.suppress(*_REFUSALS):
            modes.append(self._other())
        for mode in modes:
            for masked in (False, True) if takes_mask(mode.contract) else (False,):
                with contextlib.suppress(*_REFUSALS):
                    mode.plain.compiled(masked)
                    mode.compiled(masked)
        self._is_prepared = True
        return [(mode, masked) for mode in modes for masked in mode._compiled]

    def _other(self) -> "AgentConfig":
        if self._other_mode is None and self._plain:
            self._other_mode = self._plain._other().keeping(self.keep)
        if self._other_mode is None:
            self._other_mode = AgentConfig(  # it has all that is asked of an env
                self.policy,
                self,
                (None, None),
                None,
                self.normalization,
                self.overrides,
                not self.deterministic,
            )
        return self._other_mode
