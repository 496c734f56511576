"""What `inspect` found: as data, as text and as a page, which shows the same words as the text."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from policyrunner.policies.errors import Diagnostic
from policyrunner.policies.inspection.declarations import in_words
from policyrunner.policies.runtime.executable import Placement, label
from policyrunner.policies.support.files import PathLike, write_file
from policyrunner.policies.support.tables import counted, format_bytes, one_line, table
from policyrunner.tensors.spec import Dim, format_shape

_MOST_ROWS = 200  # of one section of the text
_COLOURS = 7  # of the page's chart; the eighth, grey, is for all other layers together


@dataclass(frozen=True)
class TensorInfo:
    """An input or an output. None stands for an unknown size, or for an unknown rank."""

    name: str
    dtype: str
    shape: tuple[Dim, ...] | None
    meaning: str = ""

    def cells(self) -> list[str]:
        return [self.name, self.dtype, format_shape(self.shape), self.meaning]


@dataclass(frozen=True)
class MemoryInfo:
    """An input that takes what an output gave one step earlier. Only a recurrent node proves that."""

    input: str
    output: str
    proven: bool

    def cells(self) -> list[str]:
        why = "proven by a recurrent node" if self.proven else "likely, from its shape and wiring"
        return [self.input, "<-", self.output, why]


@dataclass(frozen=True)
class ConstantInfo:
    """A stored tensor. `values` holds the entries of a small one."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int
    is_weight: bool
    values: list[Any] | None

    def cells(self) -> list[str]:
        values = ", ".join(f"{x:.6g}" if isinstance(x, float) else str(x) for x in self.values or ())
        return [self.name, self.dtype, format_shape(self.shape), format_bytes(self.bytes), values]


@dataclass(frozen=True)
class LayerInfo:
    """A node. Weights that several share count for the first. `operations` is None where it is unknown."""

    name: str
    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[TensorInfo, ...]
    weights: int
    weight_bytes: int
    operations: int | None
    backend: str | None  # None if it is optimised away, or if nothing can run the model

    def cells(self) -> list[str]:
        shapes = ", ".join(format_shape(output.shape) for output in self.outputs)
        amounts = ["" if amount == 0 else _count(amount) for amount in (self.weights, self.operations)]
        return [self.name, self.operator, shapes, *amounts, self.backend or ""]


@dataclass(frozen=True, repr=False)
class Inspection:
    """What is in a model. `str()` gives it as text, `to_dict()` as data and `to_html()` as a page.

    `normalises`, `samples` and `bounds` name the inputs that the graph normalises, the outputs that it
    samples and the outputs that it bounds. They are None where the graph could not be analysed.
    `fault` says why `load` refuses the file as broken, if it does.
    """

    source: str
    files: tuple[Path, ...]
    sha256: str
    ir_version: int
    opsets: dict[str, int]
    producer: str
    metadata: dict[str, str]
    diagnostics: list[Diagnostic]
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    layers: list[LayerInfo]
    constants: list[ConstantInfo]
    memories: list[MemoryInfo] = field(default_factory=list)
    normalises: list[str] | None = None
    samples: list[str] | None = None
    bounds: list[str] | None = None
    parts: list[Placement] = field(default_factory=list)
    fault: str | None = None

    @property
    def weights(self) -> int:
        """How many weights the model has."""
        return sum(layer.weights for layer in self.layers)

    @property
    def weight_bytes(self) -> int:
        """How much room they take."""
        return sum(layer.weight_bytes for layer in self.layers)

    @property
    def operations(self) -> int | None:
        """Arithmetic for one decision, a multiply-add counting as two; None if some layer's is unknown."""
        counts = [layer.operations for layer in self.layers]
        return None if None in counts else sum(filter(None, counts))

    @property
    def backend(self) -> str | None:
        """Who runs the model, or None if nothing can."""
        return label(self.parts) or None

    def to_dict(self) -> dict[str, Any]:
        """Everything, as data that JSON can hold."""
        totals = {name: getattr(self, name) for name in ("weights", "weight_bytes", "operations", "backend")}
        parts = [part._asdict() for part in self.parts]
        return asdict(self) | totals | {"files": list(map(str, self.files)), "parts": parts}

    def to_html(self, path: PathLike | None = None) -> str:
        """One page that needs no other file. It is also written to `path`, if that is given."""
        page = self._render(embedded=False)
        if path is not None:
            write_file(path, page, self.files)
        return page

    def _repr_html_(self) -> str:
        return self._render(embedded=True)

    def _render(self, *, embedded: bool) -> str:
        from policyrunner.policies.support.pages import render

        declared, metadata = in_words(self.metadata)
        return render(
            Path(__file__).with_name("inspection.html"),
            embedded=embedded,
            found=self,
            title=PurePath(self.source).name,
            summary=self._summary(),
            declared=declared,
            metadata=metadata,
            operations=self._operations(),
            shares=_shares(self.layers),
            count=_count,
            counted=counted,
            format_bytes=format_bytes,
        )

    def __repr__(self) -> str:
        size = f"{counted(len(self.layers), 'layer')}, {counted(self.weights, 'weight')}"
        return (
            f"<Inspection of {one_line(PurePath(self.source).name)}: {size}, on {self.backend or 'nothing'}>"
        )

    def __str__(self) -> str:
        """First what a user of the model needs, then how it is built."""
        headings = ["name", "operator", "output", "weights", "operations", "backend"]
        diagnostics = [
            f"  {one_line(line, 1000)}" for each in self.diagnostics for line in str(each).split("\n")
        ]
        constants = [constant.cells() for constant in self.constants if not constant.is_weight]
        parts = [[part.part, part.backend, counted(len(part.nodes), "node")] for part in self.parts]
        declared, metadata = in_words(self.metadata)
        lines = [
            one_line(self.source, 1000),
            *table(self._summary()),
            *_table("Checkpoint", declared),
            *_table("Inputs", [tensor.cells() for tensor in self.inputs]),
            *_table("Outputs", [tensor.cells() for tensor in self.outputs]),
            *_table("Memories", [memory.cells() for memory in self.memories]),
            *_table("Metadata", list(metadata.items())),
            *_section("Diagnostics", diagnostics[:_MOST_ROWS], len(diagnostics)),
            *_table("Layers", [headings, *(layer.cells() for layer in self.layers)], right=(3, 4)),
            *_table("Constants besides the weights", constants, right=(3,)),
            *_table("Compiled parts", parts),
        ]
        return "\n".join(lines)

    def _operations(self) -> str:
        known = sum(layer.operations or 0 for layer in self.layers)
        return f"at least {known:,}" if self.operations is None and known else _count(self.operations)

    def _summary(self) -> list[tuple[str, str]]:
        """The facts about the whole model, each with its label."""

        def names(which: list[str] | None) -> str:
            return "unknown" if which is None else f"yes: {', '.join(which)}" if which else "no"

        opsets = ", ".join(f"{domain} {version}" for domain, version in self.opsets.items())
        return [
            ("Producer", self.producer or "not stated"),
            ("Format", f"IR version {self.ir_version}; opset {opsets or 'not stated'}"),
            ("SHA-256", self.sha256),
            ("Weights", f"{self.weights:,} in {format_bytes(self.weight_bytes)}"),
            ("Work", f"{self._operations()} operations per decision"),
            ("Normalises", names(self.normalises)),
            ("Samples", names(self.samples)),
            ("Bounds", names(self.bounds)),
            ("Runs on", self.backend or "nothing; see the diagnostics"),
        ]


def _count(amount: int | None) -> str:
    return "*" if amount is None else f"{amount:,}"


def _table(title: str, rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> list[str]:
    return _section(title, table(rows[:_MOST_ROWS], right), len(rows))


def _section(title: str, lines: list[str], total: int) -> list[str]:
    """The first lines of `total`, under their title."""
    if total > len(lines):
        lines = [*lines, f"  ... and {total - len(lines):,} more, which --json and --html list"]
    return ["", title, *lines] if lines else []


class _Share(NamedTuple):
    """A row of the chart: one layer, or all the light ones."""

    name: str
    operator: str
    weights: float
    work: float
    colour: int


def _shares(layers: Sequence[LayerInfo]) -> list[_Share]:
    """The heaviest layers by either measure, in the graph's order, and then the rest."""

    def fractions(amount: Callable[[LayerInfo], int]) -> list[float]:
        total = sum(map(amount, layers)) or 1
        return [amount(layer) / total for layer in layers]

    weights, work = (
        fractions(lambda layer: layer.weight_bytes),
        fractions(lambda layer: layer.operations or 0),
    )
    heft = list(map(max, weights, work))
    order = sorted(range(len(layers)), key=heft.__getitem__, reverse=True)
    heavy = sorted(i for i in order[:_COLOURS] if heft[i] >= 0.01)
    shares = [
        _Share(layers[i].name, layers[i].operator, weights[i], work[i], n) for n, i in enumerate(heavy, 1)
    ]
    if rest := order[len(heavy) :]:
        name = counted(len(rest), "other layer")
        shares.append(
            _Share(name, "", sum(weights[i] for i in rest), sum(work[i] for i in rest), _COLOURS + 1)
        )
    return shares
