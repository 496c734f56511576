"""Gives a model's other outputs on backends where that could move a bit of the action.

`native` and `numpy` round each node alike, whoever else reads it. onnxruntime fuses nodes, with other
rounding, only if nothing else reads between them; and under `auto`, more nodes can change who runs the rest.
"""

from policyrunner.agents.acting.binding import DecisionBinding
from policyrunner.agents.acting.config import AgentConfig
from policyrunner.agents.acting.state import NoiseStreams

_STEADY = ("native", "numpy")


def binding_for(config: AgentConfig, noise: NoiseStreams, *, masked: bool, batched: bool) -> DecisionBinding:
    """A binding whose actions are those of the config without its kept outputs."""
    backend, plain = (each.compiled(masked)[1].backend for each in (config, config.plain))
    is_safe = not config.keep or (backend == plain and backend in _STEADY)
    return (DecisionBinding if is_safe else _PairedBinding)(config, noise, masked=masked, batched=batched)


class _PairedBinding(DecisionBinding):
    """Runs the graph without the kept outputs too, on the same inputs, for the action and its memory."""

    def __init__(self, config: AgentConfig, noise: NoiseStreams, *, masked: bool, batched: bool) -> None:
        self._plain, executable = config.plain.compiled(masked)
        self._acting = executable.bind(1)
        super().__init__(config, noise, masked=masked, batched=batched)

    def _fetch(self, rows: int) -> None:
        super()._fetch(rows)
        full, acting = self._binding, self._acting
        acting.resize(rows)
        # A critic's memory may lie among the actor's, which changes their numbers.
        numbers = {spec.name: n for n, spec in enumerate(self.decision.states)}
        renamed = {
            f"{stem}.{n}": f"{stem}.{numbers[spec.name]}"
            for n, spec in enumerate(self._plain.states)
            for stem in ("state_in", "state_out")
        }
        feeds = [(own.data, full.inputs[renamed.get(name, name)].data) for name, own in acting.inputs.items()]
        results = [
            (full.outputs[renamed.get(name, name)].data, own.data)
            for name, own in acting.outputs.items()
            if name != "status"  # the full graph's has all its checks
        ]

        def run() -> None:
            for target, source in feeds:
                target[...] = source
            full.run()
            acting.run()
            for target, source in results:
                target[...] = source

        self.run = run
