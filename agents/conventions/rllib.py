"""RLlib's recurrent and TensorFlow exports. Its feed-forward torch exports read as Godot's do."""

import re

from policyrunner.agents.conventions.godot import lay_out
from policyrunner.agents.draft import Draft, setting

_STATE = re.compile(r"state_in_(\d+)")


def apply(draft: Draft) -> None:
    """Settle the sequence lengths, the numbered states, and an attention model's windows."""
    inputs = {name.removesuffix(":0").rpartition("/")[2]: name for name in draft.graph.inputs}
    if "obs" not in inputs or not ("seq_lens" in inputs or any(map(_STATE.fullmatch, inputs))):
        return
    if "seq_lens" in inputs and draft.graph.inputs[inputs["seq_lens"]].size == 1:
        draft.set_input(
            inputs["seq_lens"], "known", "RLlib acts on sequences of one step", role="constant", value=1.0
        )
    states = {
        name: f"state_out_{found[1]}" for plain, name in inputs.items() if (found := _STATE.fullmatch(plain))
    }
    for name in states:
        if draft.input(name).window:
            _window(draft, name)
    _pair_by_number(
        draft, {name: output for name, output in states.items() if draft.input(name).role is None}
    )
    if "output" in draft.graph.outputs:
        lay_out(draft, "output", "RLlib's exports")


def _pair_by_number(draft: Draft, named: dict[str, str]) -> None:
    """Go by the numbers only where the graph itself cannot tell."""
    heads = {head.name: head for head in draft.open_outputs() if head.name in named.values()}
    options = {
        name: [
            out
            for out, head in heads.items()
            if name in head.inputs and head.size == draft.graph.inputs[name].size
        ]
        for name in named
    }
    by_flow = draft.graph.pair_by_flow(options)
    if all(named[name] == output for name, output in by_flow.items()):
        for name, output in named.items():
            if output in options[name]:
                same = setting(f"inputs.{name}", output=output)
                why = f"RLlib numbers its states alike; to confirm it, {same}"
                draft.set_input(name, "assumed", why, role="memory", output=output)


def _window(draft: Draft, name: str) -> None:
    """An attention layer sees the last few of its own inputs, of which the model puts out the newest."""
    width = draft.graph.inputs[name].shape[-1]
    rows = [
        head.name for head in draft.open_outputs() if head.size == width and draft.graph.is_hidden(head.name)
    ]
    if len(rows) == 1:
        draft.set_input(
            name, "known", "it is an RLlib attention model's memory", role="memory", output=rows[0]
        )
