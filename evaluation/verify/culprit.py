"""Find the first node at which a backend leaves the judge, whatever the backend is."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx_ir as ir

from policyrunner.evaluation.verify.judge import Judge, Row
from policyrunner.evaluation.verify.outputs import answers, distance
from policyrunner.policies.analysis.flow import operands, upstream
from policyrunner.policies.policy import Policy
from policyrunner.tensors.errors import PolicyRunnerError


def first_divergence(policy: Policy, rows: Sequence[Row], threshold: float) -> ir.Node | None:
    """A node whose result is off by more than the threshold, although what it reads is not.

    A compiled backend shows no inner values. So the model is cut off after a node and compiled anew, which
    also leaves the fusions ahead of that node as they were. Halving finds the place in a few cuts.
    """
    model = Policy(policy.source, replace(policy.options, optimize=False)).model  # as imported, unfolded
    verdicts: dict[ir.Value, bool] = {}

    def diverges(value: ir.Value) -> bool:
        if value not in verdicts:
            verdicts[value] = _error_at(policy, model, value.name or "", rows) > threshold
        return verdicts[value]

    order = [value for node in model.graph for value in node.outputs]
    wrong = next(filter(diverges, model.graph.outputs), None)
    while wrong is not None:
        wrong = _narrowed(wrong, order, diverges)
        earlier = next((value for value in operands(wrong) if value.producer() and diverges(value)), None)
        if earlier is None:
            return wrong.producer()
        wrong = earlier
    return None


def _narrowed(wrong: ir.Value, order: list[ir.Value], diverges: Callable[[ir.Value], bool]) -> ir.Value:
    """An early one among the wrong values that this one comes from. A right value clears all before it."""
    suspects = upstream([wrong]) - {wrong}
    while order := [value for value in order if value in suspects]:
        middle = order[len(order) // 2]
        if diverges(middle):
            wrong, suspects = middle, suspects & upstream([middle]) - {middle}
        else:
            suspects -= upstream([middle])
    return wrong


def _error_at(policy: Policy, model: ir.Model, name: str, rows: Sequence[Row]) -> float:
    """How far one value is from the judge's: infinitely if the backend fails, and 0 if nobody can tell."""
    options = replace(policy.options, importing=replace(policy.options.importing, outputs=[name]))
    try:
        cut = Policy(policy.source, options)
        judge = Judge(ir.serde.serialize_model(model), cut.inputs, cut.outputs)
        expected = [judge.run(row)[name] for row in rows]
    except PolicyRunnerError:
        return 0.0
    try:
        return max(distance(found[name], expected[i]) for i, found in answers(cut, rows))
    except Exception:  # a backend under test may raise anything
        return float("inf")
