"""The decision graph as a C file and its header, which give the very bits of the `native` backend."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from policyrunner.agents.acting.config import AgentConfig
from policyrunner.agents.decision import Decision, build_decision
from policyrunner.agents.errors import MismatchError
from policyrunner.agents.export.c_interface import (
    MARK,
    interface_of,
    prefix_for,
    size_in_bytes,
)
from policyrunner.agents.export.c_source import SourceWriter
from policyrunner.agents.export.trial import compare, describe_dropped
from policyrunner.policies.backends import Part
from policyrunner.policies.backends.native.rows import RowBackend, RowProgram
from policyrunner.policies.compiler.schedule import multiplications
from policyrunner.policies.errors import naming
from policyrunner.policies.graphs import describe, operator_name, spec_of
from policyrunner.policies.support.files import PathLike, check_output, read_bytes, replacing
from policyrunner.policies.support.tables import counted
from policyrunner.tensors import Array
from policyrunner.tensors.errors import FileError


@dataclass(frozen=True)
class PackedC:
    """A policy that was written as C, with what it needs of a machine. Sizes are in bytes."""

    path: Path
    header: Path
    flash: int  # for the constants; the code adds a few thousand
    state: int  # RAM for each agent
    stack: int  # RAM for the arrays of a call
    multiplications: int  # in the layers, for one decision
    decisions_checked: int
    dropped: tuple[str, ...]  # the source's outputs that it does not give

    def __str__(self) -> str:
        lines = [
            f"wrote {self.path} and {self.header}; "
            f"the program matches the source on {self.decisions_checked} decisions",
            f"  flash            {self.flash:,} bytes of constants, and a few kB of code",
            f"  RAM              {counted(self.state, 'byte')} for each agent, "
            f"and {self.stack:,} of stack plus a few hundred",
            f"  multiplications  {self.multiplications:,} for each decision",
        ]
        return "\n".join([*lines, *describe_dropped(self.dropped)])

    def to_dict(self) -> dict[str, Any]:
        """What `pack --json` prints."""
        return {
            "path": str(self.path),
            "header": str(self.header),
            "flash_bytes": self.flash,
            "ram_bytes": self.state + self.stack,
            "state_bytes": self.state,
            "stack_bytes": self.stack,
            "multiplications": self.multiplications,
            "decisions_checked": self.decisions_checked,
            "dropped": list(self.dropped),
        }


def pack_c(config: AgentConfig, masked: bool, path: Path, sources: Sequence[PathLike]) -> PackedC:
    """Convert, compare with the source, and only then write both files."""
    prefix, header = prefix_for(path), check_output(path.with_suffix(".h"), sources)
    for file in (path, header):
        _refuse_others_code(file)
    decision = build_decision(
        config.policy,
        config.contract,
        config.normalization,
        deterministic=True,
        masked=masked,
        keep=config.keep,
    )
    graph = decision.model.graph
    specs = {spec.name: spec for spec in map(spec_of, (*graph.inputs, *graph.outputs))}
    program = _converted(config, decision)
    interface = interface_of(prefix, config, decision, specs)
    writer = SourceWriter(interface, decision, program)

    def run(feeds: dict[str, Array]) -> dict[str, Array]:
        given = writer.evaluate(feeds).items()
        return {name: x.reshape(1, *(specs[name].at(1) if name in specs else [-1])) for name, x in given}

    decisions = compare(config, masked, run, [1])
    in_state = writer.work if writer.works_in_state else []
    with replacing(header, sources) as new_header, replacing(path, sources) as new_source:
        new_header.write_bytes(interface.header(header.name, _about(config), in_state).encode())
        new_source.write_bytes(writer.source(header.name, decisions).encode())
    return PackedC(
        path,
        header,
        flash=writer.text.flash,
        state=size_in_bytes(interface.memory, in_state),
        stack=writer.text.stack + (0 if in_state else size_in_bytes(writer.work)),
        multiplications=multiplications([result.operation for result in writer.results.values()]),
        decisions_checked=len(decisions),
        dropped=decision.dropped,
    )


def _refuse_others_code(file: Path) -> None:
    """A slip such as `-o main.c` must not cost anyone their program."""
    text = read_bytes(file, "C file") if file.exists() else b""
    if text and MARK.encode() not in text.partition(b"\n")[0]:
        raise FileError(f"{file}: policyrunner did not write this file; move it, or choose another name")


def _about(config: AgentConfig) -> list[str]:
    policy = config.policy
    name = policy.path.name if policy.path else "a model in memory"
    return [
        f"The policy of {name}, with all that stands between an observation and an action.",
        f"SHA-256 of the model: {policy.sha256}",
    ]


def _converted(config: AgentConfig, decision: Decision) -> RowProgram:
    """The very graph that an agent's backend is given, as operations."""
    backend, part = RowBackend(), Part("decision", config.policy.many_rows(decision.model).model.ir)
    refused: dict[tuple[str, str], list[str]] = {}
    for node in part.graph:
        if reason := backend.supports(node).reason:
            if operator_name(node) not in backend.operators():
                reason = "there is no C for this operator"
            refused.setdefault((operator_name(node), reason), []).append(describe(node))
    if refused:
        remedy = "pack it as ONNX, or export it without that"
        problems = [
            f"C cannot express {first}{f' and {len(more)} more like it' * bool(more)}: {reason}; {remedy}"
            for (_, reason), (first, *more) in refused.items()
        ]
        raise MismatchError(config.policy.name, problems)
    with naming(config.policy.name):
        program = backend.compile(part)
    assert isinstance(program, RowProgram)
    return program
