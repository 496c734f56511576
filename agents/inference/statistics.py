"""Observation statistics that do not fit, would be applied twice, or lie unused."""

import shlex

from policyrunner.agents.draft import Draft, setting
from policyrunner.agents.normalization import Normalization
from policyrunner.agents.normalization_files import statistics_beside


def check_statistics(draft: Draft, statistics: Normalization | None) -> None:
    """Refuse statistics of the wrong size, and warn of those that are one too many or forgotten."""
    observed = draft.inputs_with("observation")
    if statistics is None:
        is_settled = any(
            draft.input(n).normalize is False or draft.graph.inputs[n].is_normalised for n in observed
        )
        if (
            draft.policy.path
            and not is_settled
            and not draft.is_packed
            and (found := statistics_beside(draft.policy.path))
        ):
            draft.warn(
                f"{found[0].name} lies beside the model, but no statistics are used; if training "
                f"normalised, add --normalize {shlex.quote(str(found[0]))} (normalize= in Python)"
            )
        return
    for index, problem in enumerate(statistics.problems(draft.contract)):
        draft.refuse(f"normalize.{index}", problem)
    for name in statistics.inputs(draft.contract):
        if draft.graph.inputs[name].is_normalised:
            draft.warn(
                f"the graph already starts by normalising input {name!r}, so {statistics} would normalise it "
                f"twice; leave the statistics out, or {setting(f'inputs.{name}', normalize=False)}"
            )
