"""Find the graph for one row, and free its batch axis. Every rewrite is checked against the unchanged graph."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from policyrunner.policies.builder import data_type
from policyrunner.policies.errors import LimitError, ModelError, RunError, UnsupportedError
from policyrunner.policies.graphs import constant, schema_of, static_shape
from policyrunner.policies.layout import Layout, join, readings
from policyrunner.policies.model import Model
from policyrunner.policies.passes.batching import Place, add_batch
from policyrunner.policies.passes.fold import fold
from policyrunner.policies.passes.lift import lift
from policyrunner.policies.passes.specialize import Shapes, specialize
from policyrunner.policies.passes.unbake import pad_one_row, unbake
from policyrunner.policies.probe import Prober, Values, agree, made_up_rows
from policyrunner.tensors import Array

_ROWS = 3  # how many rows a check runs


@dataclass(frozen=True)
class Rows:
    """A file, understood one row at a time."""

    model: Model  # the graph for one row
    layout: Layout
    outputs: Mapping[str, Place]  # where the file's outputs have the batch; constants are left out
    free: bool = False  # whether the file itself runs at any batch size
    separate: bool = True  # False if, in a batch, the file lets rows affect each other
    padded: bool = False  # whether `model` computes a whole padded batch to get one row


def find_rows(unchanged: ir.Model, shapes: Shapes, prober: Prober) -> Rows:
    """Try each reading of the inputs until one runs. Raises the first reading's error if none does."""
    lifted, first = lift(unchanged), None
    for layout in readings(unchanged.graph, shapes):
        try:
            return (_from_single if layout.size == 1 else _from_baked)(unchanged, lifted, layout, prober)
        except LimitError:
            raise
        except (ModelError, RunError) as error:
            first = first if first and layout.size > 1 else error
    raise first or ModelError("the graph has no inputs")


def _from_single(unchanged: ir.Model, lifted: ir.Model, layout: Layout, prober: Prober) -> Rows:
    model = specialize(lifted, layout.rows, prober.limits)
    try:
        feeds, singles = _run_made_up(Model(unchanged), layout.rows, prober, _ROWS if layout.free else 1)
    except UnsupportedError:  # nothing can run it, so there is nothing to check; it can still be read
        return Rows(model, layout, _usual_places(model, layout), free=layout.free)
    _learn_shapes(model, singles[0], prober)
    _check(model, feeds[:1], singles[:1], prober)
    usual = _usual_places(model, layout)
    if not layout.free or None in layout.places.values():
        return Rows(model, layout, usual)
    try:
        batch = prober.run(Model(unchanged), _joined(feeds, layout.places))
    except RunError:  # declared free, but baked in at 1
        return Rows(model, layout, usual)
    found = {name: _place(singles[0][name].shape, batch[name].shape, _ROWS) for name in usual}
    places = {name: place[0] for name, place in found.items() if place}
    separate = len(places) == len(usual) and not any(_mixes(batch[name], singles, name) for name in batch)
    separate = separate and all(agree(join([row[n] for row in singles], places[n]), batch[n]) for n in places)
    return Rows(model, layout, places if separate else usual, free=True, separate=separate)


def _from_baked(unchanged: ir.Model, lifted: ir.Model, layout: Layout, prober: Prober) -> Rows:
    """A file that runs at one batch size above 1. The same row among different others must give the same."""
    size, whole = layout.size, specialize(lifted, layout.shapes(layout.size), prober.limits)
    feeds, _ = _run_made_up(Model(unchanged), layout.shapes(size), prober, 1)
    rows = [
        {name: np.take(x, [i], layout.places[name]) for name, x in feeds[0].items()} for i in (0, size - 1)
    ]
    mixed = prober.run(Model(unchanged), feeds[0])
    alike = prober.run(Model(unchanged), _joined(rows[:1] * size, layout.places))
    _learn_shapes(whole, mixed, prober)
    places = {name: _baked_place(mixed[name], size) for name in _varying_outputs(whole)}
    if not all(agree(np.take(mixed[n], [0], p), np.take(alike[n], [size - 1], p)) for n, p in places.items()):
        raise ModelError("its rows depend on each other")
    expected = [{**mixed, **{n: np.take(mixed[n], [i], p) for n, p in places.items()}} for i in (0, size - 1)]
    for candidate in _unbaked(lifted, whole, size):
        try:
            model = specialize(candidate, layout.rows, prober.limits)
            _check(model, rows, expected, prober)
        except (ModelError, RunError):
            continue
        return Rows(model, layout, places)
    return Rows(pad_one_row(whole, layout.rows, places, prober.limits), layout, places, padded=True)


def _unbaked(lifted: ir.Model, whole: Model, size: int) -> Iterator[ir.Model]:
    yield lifted
    yield unbake(lifted, size)
    if not whole.noise:  # folding turns computed shapes into constants
        yield unbake(whole.ir, size)


def _baked_place(output: Array, size: int) -> int:
    if output.ndim == 3 and output.shape[1] == size != output.shape[0]:
        return 1
    if output.shape[:1] != (size,):
        raise ModelError(f"an output of shape {output.shape} has no batch axis of {size}")
    return 0


def free_batch(
    model: Model, inputs: Mapping[str, Place], outputs: Mapping[str, Place], prober: Prober
) -> Model:
    """The one-row graph with a free batch axis. Raises UnsupportedError where that cannot be trusted."""
    places = {**dict.fromkeys(noise.name for noise in model.noise), **inputs}
    batched = replace(model, ir=add_batch(model.ir, places, outputs))
    shapes = {value.name or "": static_shape(value) or () for value in model.graph.inputs}
    try:
        feeds, singles = _run_made_up(model, shapes, prober, _ROWS)
        batch = prober.run(batched, _joined(feeds, places))
    except RunError as error:
        raise UnsupportedError(f"the rewrite could not be checked: {error}") from None
    except UnsupportedError:  # as above: nothing can run it
        return batched
    for name, place in outputs.items():
        if not agree(join([single[name] for single in singles], place), batch[name]):
            raise UnsupportedError(f"in a batch, output {name!r} is not what it is row by row")
    return batched


def _run_made_up(
    model: Model, shapes: Shapes, prober: Prober, count: int
) -> tuple[list[Values], list[Values]]:
    failures = []
    for feeds in made_up_rows(model.graph, shapes, count):
        try:
            return feeds, [prober.run(model, row) for row in feeds]
        except RunError as error:
            failures.append(error)
    raise failures[0]


def _check(model: Model, feeds: Sequence[Values], expected: Sequence[Values], prober: Prober) -> None:
    for row, wanted in zip(feeds, expected, strict=True):
        got = prober.run(model, row)
        for value in model.graph.outputs:
            name = value.name or ""
            if not agree(wanted[name], got[name]) or static_shape(value) != got[name].shape:
                raise ModelError(f"output {name!r} changes when the graph is prepared for one row")


def _learn_shapes(model: Model, seen: Values, prober: Prober) -> None:
    """Take from a run what inference cannot know: the outputs of stand-ins, and those of the graph."""

    def learn(value: ir.Value) -> bool:
        array = seen.get(value.name or "")
        if array is None or (value.type is not None and static_shape(value) == array.shape):
            return False
        value.type, value.shape = ir.TensorType(data_type(array.dtype)), ir.Shape(array.shape)
        return True

    if sum(learn(value) for node in model.graph if schema_of(node) is None for value in node.outputs):
        fold(model.ir, prober.limits)
    for value in model.graph.outputs:
        learn(value)


def _varying_outputs(model: Model) -> list[str]:
    def is_constant(node: ir.Node | None) -> bool:
        return node is not None and node.op_type == "Identity" and constant(node.inputs[0]) is not None

    return [value.name or "" for value in model.graph.outputs if not is_constant(value.producer())]


def _usual_places(model: Model, layout: Layout) -> dict[str, Place]:
    """Where the file does not show it: as in an input of the same shape, else on a leading axis of 1."""
    like = {shape: layout.places[name] for name, shape in layout.rows.items()}
    unbatched = all(place is None for place in layout.places.values())
    shapes = {value.name: static_shape(value) or () for value in model.graph.outputs}
    return {
        name: like.get(shapes[name], 0 if shapes[name][:1] == (1,) and not unbatched else None)
        for name in _varying_outputs(model)
    }


def _joined(rows: Sequence[Values], places: Mapping[str, Place]) -> Values:
    return {name: join([row[name] for row in rows], places[name]) for name in rows[0]}


def _place(single: tuple[int, ...], batch: tuple[int, ...], size: int) -> list[Place]:
    """The places that turn the shape of one row into that of a batch."""
    axes = [axis for axis, dim in enumerate(single) if dim == 1]
    return [
        *(axis for axis in axes if (*single[:axis], size, *single[axis + 1 :]) == batch),
        *([None] if (size, *single) == batch else []),
    ]


def _mixes(together: Array, singles: Sequence[Values], name: str) -> bool:
    """Whether a value holds other numbers in a batch than row by row. An ArgMax could hide that."""
    if together.dtype.kind != "f" or together.size != len(singles) * singles[0][name].size:
        return False
    apart = np.concatenate([single[name].ravel() for single in singles])
    return not agree(np.sort(apart), np.sort(together.ravel()))
