"""Which of a model's own outputs an agent can give beside its action."""

from collections.abc import Iterable

from policyrunner.agents.contract import Contract, Input, fixed_shapes
from policyrunner.policies.analysis.flow import upstream
from policyrunner.policies.graphs import ORDINARY_TYPES, static_shape
from policyrunner.policies.policy import Policy
from policyrunner.tensors.errors import UsageError


def output_names(given: object, argument: str) -> list[str]:
    """One name or several, as a list without repeats."""
    names = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not all(isinstance(name, str) for name in names):
        raise UsageError(
            f"{argument} must be the names of outputs, as in {argument}=['value'], not {given!r}"
        )
    return list(dict.fromkeys(map(str, names)))


def obstacles(policy: Policy, contract: Contract) -> dict[str, str | None]:
    """For each output, why an agent cannot give it; None if it can."""
    graph = policy.one_row(fixed_shapes(contract)).graph
    outputs = {str(value.name): value for value in graph.outputs}
    fed = {value: contract.inputs.get(str(value.name), Input()) for value in graph.inputs}

    def unfed(names: set[str | None]) -> list[str]:
        """The inputs without a value that these outputs need, now or through memory."""
        needed = upstream(value for name, value in outputs.items() if name in names)
        reached = {value: how for value, how in fed.items() if value in needed}
        if not (carried := {how.output for how in reached.values()}) <= names:
            return unfed(names | carried)
        return [str(value.name) for value, how in reached.items() if how == Input(role="constant")]

    held = unfed({name for how in contract.action.values() for name in how.outputs()})  # the user's zeros
    found: dict[str, str | None] = dict.fromkeys(outputs)
    for name, value in outputs.items():
        if value.dtype not in ORDINARY_TYPES or static_shape(value) is None:
            found[name] = "it is no array of numbers with a fixed shape; leave it out"
        elif lacking := [each for each in unfed({name}) if each not in held]:
            found[name] = (
                f"it needs the input {lacking[0]!r}, which nothing feeds; leave it out, or say what that "
                f"input takes, as in --set inputs.{lacking[0]}.value=0 or --set inputs.{lacking[0]}.role=step"
            )
    return found
