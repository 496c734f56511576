"""Tensors in, tensors out, under the file's own names."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from policyrunner.policies.backends.functions import Functions
from policyrunner.policies.backends.registry import BackendLike, choose
from policyrunner.policies.batching.dispatch import Dispatcher, arrange
from policyrunner.policies.batching.many_rows import ManyRows
from policyrunner.policies.batching.one_row import OneRow, find_rows
from policyrunner.policies.batching.probe import probe
from policyrunner.policies.binding import Binding
from policyrunner.policies.errors import (
    Diagnostic,
    Level,
    LimitError,
    ModelError,
    RunError,
    UnsupportedError,
    naming,
)
from policyrunner.policies.graphs import schema_of
from policyrunner.policies.graphs.model import Model
from policyrunner.policies.limits import Limits
from policyrunner.policies.passes.fold import folded
from policyrunner.policies.passes.specialize import Shapes
from policyrunner.policies.readers.facts import Facts, Network, facts_in, read_network
from policyrunner.policies.readers.importer import ImportOptions, import_model
from policyrunner.policies.readers.source import Source, SourceLike, read_source
from policyrunner.policies.runtime.executable import Executable, Placement, Toolchain, label
from policyrunner.policies.runtime.sampling import Streams
from policyrunner.policies.support.files import PathLike, write_file
from policyrunner.tensors import Allocator, Array, TensorSpec
from policyrunner.tensors.errors import ShapeError, UsageError, warn


@dataclass(frozen=True)
class LoadOptions:
    """The options of `load`."""

    backend: BackendLike = "auto"
    threads: int = 1
    providers: Sequence[str] | None = None
    functions: Functions | None = None
    seed: int = 0
    optimize: bool = True
    importing: ImportOptions = field(default_factory=ImportOptions)


class Policy:
    """A loaded model; get one from `load`. Any number of threads may run it.

    It pickles as the file's contents and its options, so the copy needs no file.
    """

    def __init__(self, source: Source, options: LoadOptions) -> None:
        if not isinstance(options.seed, int | np.integer) or options.seed < 0:
            raise UsageError(f"seed={options.seed!r}: give a whole number from 0 up")
        self.source, self.options = source, options
        backends, auto = choose(options.backend, options.threads, options.providers, options.functions)
        self._toolchain = Toolchain(backends, auto, options.importing.limits)
        self._imported = import_model(source, options.importing)
        self._rows: dict[tuple[Any, ...], OneRow] = {}
        self._streams = Streams(options.seed)

    @property
    def name(self) -> str:
        """The path as it was given, or "<bytes>" or "<model>"."""
        return self.source.name

    @property
    def files(self) -> tuple[Path, ...]:
        """The model file and its data files; empty if it came from memory."""
        return self.source.files

    @property
    def path(self) -> Path | None:
        """The model file, if there is one."""
        return self.files[0] if self.files else None

    @property
    def sha256(self) -> str:
        """The hash of the contents, which is the file's own unless it has external data."""
        return self.source.sha256

    @property
    def metadata(self) -> dict[str, str]:
        """The file's `metadata_props`."""
        return dict(self._imported.model.metadata_props)

    @cached_property
    def facts(self) -> Facts | None:
        """What it declares besides its contract, if it came from a checkpoint."""
        return facts_in(self.metadata, self.name)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The inputs with their true shapes; the batch axis is called "batch"."""
        return self._dispatcher.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The outputs with their true shapes; a constant one has no batch axis."""
        named = zip(self._imported.output_names, self._dispatcher.outputs, strict=True)
        return tuple(TensorSpec(name, spec.dtype, spec.shape) for name, spec in named)

    @property
    def unranked(self) -> list[str | None]:
        """The inputs of which the file does not even give the rank."""
        return [value.name for value in self._imported.model.graph.inputs if value.shape is None]

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """What the importer and the backends have to say, the most serious first."""
        found = list(self._imported.diagnostics)
        try:
            self.placement()
        except UnsupportedError as error:
            found.append(Diagnostic(Level.ERROR, str(error), error.node))
        found += dict.fromkeys(self._toolchain.diagnostics)
        return sorted(found, key=lambda diagnostic: list(Level).index(diagnostic.level))

    @property
    def backend(self) -> str:
        """Who runs it, such as "native" or "onnxruntime+native"."""
        return label(self.placement())

    def placement(self) -> list[Placement]:
        """For each part of the graph: its backend, its debug name and its nodes."""
        with naming(self.name):
            return self._dispatcher.placements()

    def run(self, feeds: Mapping[str, ArrayLike], *, deterministic: bool = False) -> dict[str, Array]:
        """The outputs by name, as new arrays. Any batch size works, whatever the file declares.

        A sampling model draws from `load`'s seed; with `deterministic` it gives its mean or its mode.
        """
        with naming(self.name):
            self.refuse_faults()
            streams = None if deterministic else self._streams
            results = self._dispatcher.run(arrange(self.inputs, feeds), streams)
        return dict(zip(self._imported.output_names, results, strict=True))

    def bind(
        self, batch: int = 1, *, deterministic: bool = False, allocator: Allocator | None = None
    ) -> Binding:
        """Buffers of its own for one thread. A sampling model's binding draws from `load`'s seed afresh."""
        with naming(self.name):
            self.refuse_faults()
            program = self._dispatcher.program(None if deterministic else Streams(self.options.seed))
            return Binding(program, batch, allocator, self._imported.output_names)

    def trace(self, feeds: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Every value of the unchanged graph by name, computed step by step on the numpy executor.

        Feed the shapes that the file declares. Sampling nodes give their mean or their mode.
        """
        with naming(self.name):
            arrays = arrange(self.inputs, feeds)
            named = {spec.name: array for spec, array in zip(self.inputs, arrays, strict=True)}
            values = probe(Model(self._imported.model), self._toolchain)(named)
            return {name: np.array(array) for name, array in values.items()}

    def save(self, path: PathLike) -> None:
        """Write the imported model as one ONNX file, with the file's own inputs and outputs."""
        with naming(self.name):
            data = ir.serde.serialize_model(self.model).SerializeToString()
        write_file(path, data, self.files)

    @cached_property
    def model(self) -> ir.Model:
        """The imported graph, in the shapes that the file declares. Read it, but do not change it."""
        if not self.options.optimize:
            return self._imported.model
        with naming(self.name):
            try:
                return folded(self._imported.model, self._toolchain.limits, keep_compact=True)
            except LimitError:
                raise
            except ModelError:  # a diagnostic has said so already
                return self._imported.model

    def one_row(self, shapes: Shapes | None = None) -> Model:
        """A copy of the graph for one row, to build on. `shapes` fills in inputs with open sizes."""
        with naming(self.name):
            return self._find_rows(shapes or {}).model.copy()

    def compile_rows(self, model: Model) -> Executable:
        """Compile a graph for one row on this policy's backends; every tensor gains a leading batch axis."""
        with naming(self.name):
            self.refuse_faults()
            executable = ManyRows(model, self._toolchain).executable()
            executable.program()
            return executable

    def many_rows(self, model: Model) -> ManyRows:
        """A graph for one row, to be exported; every tensor gains a leading batch axis."""
        with naming(self.name):
            return ManyRows(model, self._toolchain)

    def refuse_faults(self) -> None:
        """Raise ModelError if the model must not run at all, as with NaN weights."""
        if self._imported.faults:
            raise ModelError(f"{self.name}: {self._imported.faults[0].message}")

    def _find_rows(self, shapes: Shapes) -> OneRow:
        key = tuple(sorted((name, tuple(shape)) for name, shape in shapes.items()))
        if key not in self._rows:
            self._rows[key] = find_rows(self._imported.model, shapes, self._toolchain)
        return self._rows[key]

    @cached_property
    def _dispatcher(self) -> Dispatcher:
        with naming(self.name):
            try:
                rows = self._find_rows({})
            except LimitError:
                raise
            except (ModelError, RunError, ShapeError, UnsupportedError) as error:
                level = Level.INFORMATION if isinstance(error, ShapeError) else Level.WARNING
                self._toolchain.note(level, f"it runs only in the shapes that it declares: {error}")
                rows = None
            return Dispatcher(self._imported.model, rows, self._toolchain, self.options.optimize)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.source, self.options), {"_streams": copy.deepcopy(self._streams)}

    def __repr__(self) -> str:
        return f"Policy({self.name!r})"


ModelLike: TypeAlias = SourceLike | Policy


def load(
    model: ModelLike,
    backend: BackendLike = "auto",
    *,
    outputs: Sequence[str] | None = None,
    threads: int = 1,
    providers: Sequence[str] | None = None,
    seed: int = 0,
    optimize: bool = True,
    metadata: bool = True,
    weights: str | None = None,
    activations: str | None = None,
    strict: bool = False,
    functions: Functions | None = None,
    limits: Limits | None = None,
    network: Mapping[str, Any] | None = None,
) -> Policy:
    """Load an ONNX model or a checkpoint: a path, `hf://OWNER/REPO`, bytes, a ModelProto or a live model.

        policy = load("ppo.onnx", backend="numpy")
        logits = policy.run({"obs": obs})["logits"]

    Args:
        backend: "auto", "numpy", "onnxruntime", "native", a plug-in's name, a `Backend`, or a list of those.
        outputs: Compute only these values; they may be intermediate ones.
        threads: How many threads a backend may use for one call.
        providers: onnxruntime's execution providers. A missing one is an error.
        seed: Of the noise that a sampling model draws.
        optimize: Whether to fold constants and free the batch axis.
        metadata: Whether to keep the file's metadata.
        weights: Round the weights to "float16" or "float32".
        activations: Compute in "float16" or "float32". Inputs and outputs keep their types.
        strict: Make warnings errors.
        functions: Python functions for unknown operators, by "Name" or "domain::Name".
        limits: Bounds on the model's size and loops.
        network: What a state dict cannot say, such as `{"activation": "relu"}`.
    """
    limits = limits or Limits.from_environment()
    if not isinstance(limits, Limits):
        raise UsageError(f"limits={limits!r}: give a Limits, such as Limits(nodes=500_000)")
    importing = ImportOptions(outputs, metadata, weights, activations, limits)
    settings = read_network(network)
    source = (
        model.source.with_network(settings)
        if isinstance(model, Policy)
        else read_source(model, limits, settings)
    )
    policy = Policy(source, LoadOptions(backend, threads, providers, functions, seed, optimize, importing))
    policy.refuse_faults()
    try:
        policy.placement()
    except UnsupportedError:
        # A model with stand-ins still opens, to be inspected and saved; it refuses when it is run.
        if all(schema_of(node) for node in policy.model.graph.all_nodes()):
            raise
    if strict and (serious := [d for d in policy.diagnostics if d.level in (Level.ERROR, Level.WARNING)]):
        raise ModelError("\n  ".join([f"{policy.name}: refused under strict:", *map(str, serious)]))
    for question in source.questions:
        if question.level == "assumed":
            warn(f"{policy.name}: {question}")
    return policy


def as_policy(model: ModelLike, backend: BackendLike | None = None, network: Network | None = None) -> Policy:
    """A policy that is imported but not yet planned. A given Policy keeps its options."""
    if isinstance(model, Policy):
        source = model.source.with_network(network or Network())
        if backend in (None, model.options.backend):
            return model if source is model.source else Policy(source, model.options)
        return Policy(source, replace(model.options, backend=backend or "auto"))
    options = LoadOptions(backend or "auto")
    return Policy(read_source(model, options.importing.limits, network), options)
