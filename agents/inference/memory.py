"""Which inputs are fed what an output gave at the step before."""

from policyrunner.agents.draft import Draft, setting
from policyrunner.agents.inference.names import suggests
from policyrunner.policies.analysis import Head


def pair_proven(draft: Draft) -> None:
    """The pairs that recurrent nodes prove. No name and no convention can change those."""
    for name, output in draft.graph.memory.items():
        why = f"it enters the state slot of a recurrent node that output {output!r} leaves"
        if draft.input(name).output in (None, output):
            draft.set_input(name, "known", why, role="memory", output=output)
        elif not draft.graph.is_copy(output, draft.input(name).output or output):
            draft.warn(f"input {name!r} is set to follow output {draft.input(name).output!r}, but {why}")


def alike(draft: Draft, name: str) -> list[Head]:
    """The open outputs that could be fed to an input: those of its size that depend on it."""
    use, acting = draft.graph.inputs[name], {action.output for action in draft.contract.action.values()}
    sized = [head for head in draft.open_outputs() if head.size == use.size and name in head.inputs]
    return [head for head in sized if head.name not in acting and head.density is None]


def successors(draft: Draft, name: str) -> list[str]:
    """Those of `alike` for which there is more to go by than a mere path."""
    graph, use, heads = draft.graph, draft.graph.inputs[name], alike(draft, name)
    if len(draft.open_outputs()) < 2:  # something must be left to act with
        return []
    declared = draft.input(name).role == "memory"
    is_likely = declared or suggests(name, "memory")
    heads = [h for h in heads if is_likely or graph.carries(h.name, name) or graph.is_hidden(h.name)]
    heads = [head for head in heads if not _is_named_otherwise(head.name)] or (heads if declared else [])
    return [head.name for head in [head for head in heads if head.shape == use.shape] or heads]


def _is_named_otherwise(output: str) -> bool:
    return not suggests(output, "memory") and any(suggests(output, w) for w in ("action", "value", "spread"))


def pair_assumed(draft: Draft) -> None:
    """Pair what is left where one reading fits, as in an unrolled cell or a counter."""
    names = [name for name in draft.inputs_with(None, "memory") if _is_open(draft, name)]
    options = {name: found for name in names if (found := successors(draft, name))}
    pairs = draft.graph.pair_by_flow(options)
    for name, outputs in options.items():
        part, left = f"inputs.{name}", [output for output in outputs if output not in pairs.values()]
        named = [output for output in left if suggests(output, "memory")]
        if len(options) == 1 and left and all(draft.graph.is_copy(left[0], output) for output in left):
            pairs[name] = (named or left)[-1]
        elif len(options) == 1 and len(named) == 1:
            pairs.setdefault(name, named[0])
        if name in pairs:
            same = setting(part, output=pairs[name])
            why = f"it is memory, and output {pairs[name]!r} is its next value; to confirm it, {same}"
            fields = {"role": "memory"} if draft.input(name).role is None else {}
            draft.set_input(name, "assumed", why, **fields, output=pairs[name])
        elif left:
            readings = {f"from output {out!r}": setting(part, role="memory", output=out) for out in left}
            draft.refuse_as_ambiguous(
                part, f"input {name!r} looks like memory, and several outputs could feed it", readings
            )


def _is_open(draft: Draft, name: str) -> bool:
    fed = draft.input(name)
    if fed.output is not None or f"inputs.{name}" in draft.problems or fed.window:
        return False
    # Without a space, the input that the observation goes to must not be mistaken for memory.
    others = [other for other in draft.inputs_with(None, "observation") if other != name]
    return fed.role == "memory" or bool(others and not suggests(name, "observation"))


def check_memory(draft: Draft) -> None:
    """Refuse memory that has no output, or one of the wrong size."""
    for name in draft.inputs_with("memory"):
        fed, use, part = draft.input(name), draft.graph.inputs[name], f"inputs.{name}"
        fitting = [h.name for h in draft.graph.outputs.values() if h.size * (fed.window or 1) == use.size]
        if fed.output not in fitting:
            found = (
                "names no output" if fed.output is None else f"follows output {fed.output!r}, of another size"
            )
            remedy = " or ".join(setting(part, output=output) for output in fitting)
            draft.refuse(
                part, f"memory {name!r} of shape {use.shape} {found}; {remedy or 'no output fits it'}"
            )
