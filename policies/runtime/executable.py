"""Decide who runs which nodes, and compile the parts into one program."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from policyrunner.policies.backends.base import Backend, Part, Program, Signature
from policyrunner.policies.backends.registry import BUILT_IN, GENERAL
from policyrunner.policies.binding import Binding
from policyrunner.policies.errors import REPORT_IT, Diagnostic, Level, LimitError, RunError, UnsupportedError
from policyrunner.policies.graphs import constant_output, describe, operator_name, reads, schema_of, spec_of
from policyrunner.policies.graphs.model import Model
from policyrunner.policies.graphs.traits import LAYER, has
from policyrunner.policies.limits import Limits
from policyrunner.policies.ops.kernels import tracer
from policyrunner.policies.runtime.parts import Pipeline, debug_name, extract, partition
from policyrunner.policies.runtime.sampling import Streams, with_noise
from policyrunner.tensors import Array
from policyrunner.tensors.errors import warn

# Each cut costs a call and the fusions across it. Under `auto`, `native` therefore gets a part of a graph
# only if the part has a layer, and only in a graph that stays in few pieces.
_MOST_PARTS = 4


@dataclass(frozen=True)
class Toolchain:
    """What every graph of one policy is compiled with, and what was noted on the way."""

    backends: Sequence[Backend]  # in the order in which they are asked
    auto: bool  # whether a part may go to the next backend when it fails to compile or does not pay
    limits: Limits
    diagnostics: list[Diagnostic] = field(default_factory=list)

    def note(self, level: Level, message: str, node: str | None = None) -> None:
        """Add to the policy's diagnostics."""
        self.diagnostics.append(Diagnostic(level, message, node))

    def fall_back(self, message: str, remedy: str = REPORT_IT, node: str | None = None) -> None:
        """Tell of a failure that a slower way makes up for, so that it cannot pass unseen."""
        self.note(Level.WARNING, message, node)
        warn(f"{message}; {remedy}")


class Placement(NamedTuple):
    """Who runs one part of a graph."""

    backend: str
    part: str
    nodes: list[str]

    def __repr__(self) -> str:
        return f"<Placement of {self.part} on {self.backend}: {len(self.nodes):,} nodes>"


def label(placements: Sequence[Placement]) -> str:
    """The backends at work, such as "native" or "onnxruntime+native"."""
    return "+".join(dict.fromkeys(placement.backend for placement in placements))


class Executable:
    """A graph that is cut into parts at once, so that refusals come at load, and compiled on first use.

    Raises UnsupportedError, listing every node that no backend takes. With `invariant`, a row's result has
    the same bits at every batch size.
    """

    def __init__(self, model: Model, toolchain: Toolchain, *, invariant: bool = False) -> None:
        self._model, self._toolchain, self._invariant = model, toolchain, invariant
        self._constants = _constant_outputs(model.graph)
        self._nodes = [node for node in model.graph if node.outputs[0].name not in self._constants]
        self._declined: dict[tuple[Backend, ir.Node], str | None] = {}
        self._parts = self._cut()
        self._lock = threading.Lock()
        self._program: Program | None = None

    @property
    def placements(self) -> list[Placement]:
        """Who runs what."""
        return [
            Placement(
                backend.name, debug_name(backend.name, index, nodes), [node.name or "" for node in nodes]
            )
            for index, (backend, nodes) in enumerate(self._parts)
        ] or [Placement(self._toolchain.backends[0].name, "constants", [])]

    @property
    def backend(self) -> str:
        """Who runs it, such as "native" or "onnxruntime+native"."""
        return label(self.placements)

    def program(self, streams: Streams | None = None) -> Program:
        """The whole graph, compiled once. Its noise is drawn from the streams, or else neutral."""
        with self._lock:
            self._program = self._program or self._compile()
        return with_noise(self._program, self._model.noise, streams)

    def bind(self, batch: int = 1) -> Binding:
        """Buffers for one thread."""
        return Binding(self.program(), batch)

    def _compile(self) -> Program:
        steps: list[Program] = []
        while len(steps) < len(self._parts):
            backend, nodes = self._parts[len(steps)]
            part = self._part(len(steps))
            try:
                steps.append(backend.compile(part))
            except (LimitError, MemoryError):
                raise
            except Exception as error:
                fault = _fault_of_the_model(part) if backend.name == "native" else None
                self._pass_on(backend, nodes, fault or error)
                self._parts, steps = self._cut(), []
        graph = self._model.graph
        signature = Signature(
            graph.name or "", tuple(map(spec_of, graph.inputs)), tuple(map(spec_of, graph.outputs))
        )
        return Pipeline(signature, steps, self._constants)

    def _pass_on(self, backend: Backend, nodes: Sequence[ir.Node], error: Exception) -> None:
        """Under `auto`, a part that fails to compile is left to the next backend, but never in silence."""
        refused = isinstance(error, UnsupportedError)
        cause = str(error) if refused else f"{type(error).__name__}: {error}"
        reason = f"{backend.name} fails to compile the part from {describe(nodes[0])} on: {cause}"
        if not self._toolchain.auto:
            if not refused and backend.name in BUILT_IN:
                raise error  # a bug of ours
            raise UnsupportedError(f"{reason}; try another backend") from error
        self._declined |= {(backend, node): cause for node in nodes}
        message = f"{reason}; it is left to the next backend, which may round differently"
        remedy = "choose another backend to skip the attempt" if refused else REPORT_IT
        self._toolchain.fall_back(message, remedy, nodes[0].name)

    def _part(self, index: int) -> Part:
        backend, nodes = self._parts[index]
        later = {value for _, others in self._parts[index + 1 :] for node in others for value in reads(node)}
        outputs = [
            value for node in nodes for value in node.outputs if value in later or value.is_graph_output()
        ]
        name = debug_name(backend.name, index, nodes)
        return Part(
            name, extract(self._model.ir, nodes, outputs, name), self._invariant, self._toolchain.limits
        )

    def _reason(self, backend: Backend, node: ir.Node) -> str | None:
        if (backend, node) not in self._declined:
            self._declined[backend, node] = backend.supports(node).reason
        return self._declined[backend, node]

    def _cut(self) -> list[tuple[Backend, list[ir.Node]]]:
        parts = partition(self._owners())
        if not self._toolchain.auto or all(backend.name not in GENERAL for backend, _ in parts):
            return parts
        owners = {node: backend for backend, nodes in parts for node in nodes}
        general = next(backend for backend, _ in parts if backend.name in GENERAL)
        for keep_layers in (True, False):
            for backend, nodes in parts:
                pays = keep_layers and any(has(node, LAYER) for node in nodes)
                if (
                    backend.name == "native"
                    and not pays
                    and not any(self._reason(general, node) for node in nodes)
                ):
                    owners |= dict.fromkeys(nodes, general)
            parts = partition({node: owners[node] for node in self._nodes})
            if len(parts) <= _MOST_PARTS:
                break
        return parts

    def _owners(self) -> dict[ir.Node, Backend]:
        owners: dict[ir.Node, Backend] = {}
        left = self._nodes
        for backend in self._toolchain.backends:
            taken = [node for node in left if self._reason(backend, node) is None]
            if backend.name not in GENERAL or len(taken) == len(left):
                owners |= dict.fromkeys(taken, backend)
                left = [node for node in left if node not in owners]
        if left:
            raise self._refusal(left, self._toolchain.backends)
        return {node: owners[node] for node in self._nodes}

    def _refusal(self, nodes: Sequence[ir.Node], backends: Sequence[Backend]) -> UnsupportedError:
        general = [backend for backend in backends if backend.name in GENERAL]
        by_operator: dict[str, list[ir.Node]] = {}
        for node in nodes:
            if not general or any(self._reason(backend, node) for backend in general):
                by_operator.setdefault(operator_name(node), []).append(node)
        lines = ["the chosen backends cannot run these operators:"]
        for first, *more in by_operator.values():
            lines.append(f"  {describe(first)}" + (f" and {len(more)} more like it" if more else ""))
            reasons = ((backend.name, self._reason(backend, first)) for backend in backends)
            lines += [f"    {name}: {reason or 'takes it, but not the rest'}" for name, reason in reasons]
        unknown = [name for name, (first, *_) in by_operator.items() if schema_of(first) is None]
        remedy = (
            f"give a function with load(functions={{{unknown[0]!r}: ...}})"
            if unknown
            else "try another backend"
        )
        lines.append(f"{remedy}, or choose outputs that do not need them")
        return UnsupportedError("\n".join(lines), next(iter(by_operator.values()))[0].name)


def _fault_of_the_model(part: Part) -> UnsupportedError | None:
    """Our compiler may trip over a node that cannot run at all. The numpy executor tells that from a bug."""
    for fill in (0, 1):  # a sound graph may refuse one of them, as a divisor or an index
        try:
            feeds = {spec.name: np.full(spec.at(1), fill, spec.dtype) for spec in part.inputs}
            tracer(part.graph, limits=part.limits)(feeds)
            return None
        except (RunError, UnsupportedError) as error:
            fault = str(error)
    return UnsupportedError(fault)


def _constant_outputs(graph: ir.Graph) -> dict[str, Array]:
    arrays = {value.name or "": constant_output(value) for value in graph.outputs if not value.uses()}
    return {name: array for name, array in arrays.items() if array is not None}
