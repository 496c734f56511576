"""Put backends through the same inputs, and compare each with the judge and with the trainer."""

import functools
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from policyrunner.agents.agent import Agent, AgentState
from policyrunner.agents.contract import Contract
from policyrunner.evaluation.verify import inputs
from policyrunner.evaluation.verify.culprit import first_divergence
from policyrunner.evaluation.verify.findings import Comparison
from policyrunner.evaluation.verify.judge import Judge, Row
from policyrunner.evaluation.verify.outputs import answers, changes_choice, distance
from policyrunner.evaluation.verify.reference import Reference, action_error, split
from policyrunner.policies.graphs import operator_name
from policyrunner.policies.policy import Policy
from policyrunner.tensors.errors import PolicyRunnerError, PolicyRunnerWarning


class Trial:
    """Inputs with the judge's outputs for them; and where they come from observations, with decisions."""

    def __init__(self, policy: Policy, tolerance: float) -> None:
        self.rows: list[Row] = []
        self.notes: list[str] = []
        self._policy, self._tolerance = policy, tolerance
        self._expected: list[Row] = []
        self._guide: Agent | None = None
        self._decisions: list[tuple[inputs.Moment, AgentState, Any]] = []

    @functools.cached_property
    def _judge(self) -> Judge:
        judge = Judge(self._policy.source.proto, self._policy.inputs, self._policy.outputs)
        if judge.samples:
            self.notes.append("the model samples; both sides hold its sampling nodes at their mean or mode")
        return judge

    def make_up(self, contract: Contract, count: int, seed: int) -> None:
        """Use random inputs."""
        given = _shapes(contract)
        shapes = inputs.open_shapes(self._policy, self._judge, given)
        if shapes is not given:
            chosen = ", ".join(f"{name!r} {shape}" for name, shape in shapes.items())
            self.notes.append(f"the file leaves sizes open; the smallest that run were used: {chosen}")
        self._use(inputs.made_up(self._policy, self._judge, shapes, count, seed))
        self.notes.append("without an env, a decision is the largest entry of each output")

    def observe(self, guide: Agent, moments: Sequence[inputs.Moment]) -> None:
        """Use what this agent feeds the model at these moments, and keep what it decides."""
        states, actions = zip(*inputs.replay(guide, moments), strict=True)
        self._guide, self._decisions = guide, list(zip(moments, states, actions, strict=True))
        self._use(inputs.as_fed(guide, moments, states, _shapes(guide.contract)))

    def _use(self, rows: list[Row]) -> None:
        self.rows, self._expected = rows, [self._judge.run(row) for row in rows]

    def compare(self, name: str, policy: Policy) -> Comparison:
        """How one backend fares, and where it goes wrong if it does."""
        try:
            found = self._measure(name, policy)
        except Exception as error:  # a backend under test may raise anything
            found = _failed(name, policy, error)
        if found.agrees:
            return found
        # An error grows or shrinks on its way out, so it is looked for some way below its final size.
        threshold = np.clip((found.error or np.inf) / 100, self._tolerance / 10, self._tolerance)
        node = first_divergence(policy, self.rows, float(threshold))
        return replace(found, node=node.name, operator=operator_name(node)) if node else found

    def _measure(self, name: str, policy: Policy) -> Comparison:
        errors: dict[str, float] = {}
        changed = np.zeros(len(self.rows), np.bool_)
        for i, found in answers(policy, self.rows):
            for output, expected in self._expected[i].items():
                key = f"output {output!r}"
                errors[key] = max(errors.get(key, 0.0), distance(found[output], expected))
                changed[i] |= self._guide is None and changes_choice(found[output], expected, self._tolerance)
        if self._guide is not None:
            moved = np.array(self._action_errors(_twin(self._guide, policy)))
            changed = moved > self._tolerance
            if max(errors.values()) <= self._tolerance and changed.any():
                errors["the action"] = float(moved.max())
        worst = max(errors, key=errors.__getitem__)
        agrees = errors[worst] <= self._tolerance and not changed.any()
        return Comparison(name, policy.backend, agrees, errors[worst], worst, float(changed.mean()))

    def _action_errors(self, agent: Agent) -> list[float]:
        """Each step starts from the guide's memory, so that rounding does not add up over an episode."""
        errors, space = [], agent.action_space
        for moment, state, expected in self._decisions:
            agent.set_state(0, state)
            errors.append(
                action_error(split(agent.act(moment.obs, moment.mask), space), split(expected, space))
            )
        return errors


def against_trainer(
    name: str, policy: Policy, guide: Agent, reference: Reference, tolerance: float
) -> Comparison:
    """How the decisions on one backend compare with the recorded ones."""
    moments = reference.moments(guide.observation_space)
    try:
        agent = _twin(guide, policy)
        actions = [action for _, action in inputs.replay(agent, moments)]
    except Exception as error:
        return _failed(name, policy, error)
    errors = np.array(reference.errors(actions, guide.action_space))
    changed = float((errors > tolerance).mean())
    return Comparison(
        name, agent.backend, not changed, float(errors.max()), f"step {errors.argmax()}", changed
    )


def _shapes(contract: Contract) -> inputs.Shapes:
    return {name: fed.shape for name, fed in contract.inputs.items() if fed.shape is not None}


def _twin(guide: Agent, policy: Policy) -> Agent:
    with warnings.catch_warnings(action="ignore", category=PolicyRunnerWarning):  # the guide has told them
        return Agent(policy, contract=guide.contract, normalize=guide.normalization)


def _failed(name: str, policy: Policy, error: Exception) -> Comparison:
    cause = str(error) if isinstance(error, PolicyRunnerError) else f"{type(error).__name__}: {error}"
    return Comparison(name, policy.backend, agrees=False, failure=cause)
