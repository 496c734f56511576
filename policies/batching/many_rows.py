"""From a graph for one row to a program or a file for any number of rows."""

from collections.abc import Mapping
from dataclasses import replace

import onnx
import onnx_ir as ir

from policyrunner.policies.backends.base import Program, Signature
from policyrunner.policies.backends.chunks import Chunks
from policyrunner.policies.batching.batcher import Place
from policyrunner.policies.batching.layout import join, join_feeds
from policyrunner.policies.batching.probe import CHECKED_ROWS, agree, probe, run_made_up
from policyrunner.policies.batching.rules import add_batch
from policyrunner.policies.errors import RunError, UnsupportedError
from policyrunner.policies.graphs import static_shape
from policyrunner.policies.graphs.builder import Names, empty_like
from policyrunner.policies.graphs.model import Model
from policyrunner.policies.passes.fold import folded
from policyrunner.policies.passes.opsets import portable
from policyrunner.policies.runtime.executable import Executable, Toolchain
from policyrunner.tensors import BATCH, TensorSpec


def free_batch(
    model: Model, inputs: Mapping[str, Place], outputs: Mapping[str, Place], toolchain: Toolchain
) -> Model:
    """The one-row graph with a free batch axis. Raises UnsupportedError where that cannot be trusted."""
    places = {**dict.fromkeys(noise.name for noise in model.noise), **inputs}
    batched = replace(model, ir=add_batch(model.ir, places, outputs))
    shapes = {value.name or "": static_shape(value) or () for value in model.graph.inputs}
    try:
        feeds, singles = run_made_up(probe(model, toolchain), model.graph, shapes, CHECKED_ROWS)
        batch = probe(batched, toolchain)(join_feeds(feeds, places))
    except RunError as error:
        raise UnsupportedError(f"the rewrite could not be checked: {error}") from None
    except UnsupportedError:  # nothing can run it, so there is nothing to check
        return batched
    for name, place in outputs.items():
        if not agree(join([single[name] for single in singles], place), batch[name]):
            cause = f"with its batch axis freed, output {name!r} is not what it is row by row"
            toolchain.fall_back(f"{cause}, so a slower way is taken")
            raise UnsupportedError(cause)
    return batched


class ManyRows:
    """A graph for one row, whose inputs and outputs all gain a leading batch axis. Noise is an input too.

    The axis is freed where that can be trusted. Otherwise the rows run one at a time.
    """

    def __init__(self, row: Model, toolchain: Toolchain) -> None:
        self._toolchain = toolchain
        self._row = Model(folded(row.ir, toolchain.limits))
        inputs = dict.fromkeys(value.name or "" for value in self._row.graph.inputs)
        outputs = dict.fromkeys(value.name or "" for value in self._row.graph.outputs)
        try:
            self._freed: Model | None = free_batch(self._row, inputs, outputs, toolchain)
        except UnsupportedError:
            self._freed = None

    @property
    def model(self) -> Model:
        """The graph that backends are given. It has no batch axis where rows run one at a time."""
        return self._freed or self._row

    def executable(self) -> Executable:
        """On backends, with the same bits for a row at every batch size."""
        if self._freed is None:
            return _RowByRow(self._row, self._toolchain)
        return Executable(self._freed, self._toolchain, invariant=True)

    def export(self) -> onnx.ModelProto:
        """As an ordinary ONNX file."""
        return portable(_scan(self._row.ir.clone()) if self._freed is None else self._freed.ir)


class _RowByRow(Executable):
    def _compile(self) -> Program:
        row = super()._compile()
        return Chunks(Signature(row.name, _leading(row.inputs), _leading(row.outputs)), row, 1)


def _leading(specs: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(spec.name, spec.dtype, (BATCH, *spec.shape)) for spec in specs)


def _scan(single: ir.Model) -> ir.Model:
    """The graph as the body of a Scan, which is how a file runs rows one at a time."""
    model, names, body = empty_like(single), Names(single), single.graph

    def outside(value: ir.Value) -> ir.Value:
        name, value.name = value.name, names.fresh(f"{value.name}.row")
        return ir.Value(name=name, type=value.type, shape=ir.Shape([BATCH, *(static_shape(value) or ())]))

    inputs, outputs = list(map(outside, body.inputs)), list(map(outside, body.outputs))
    attributes: dict[str, ir.Graph | int] = {"body": body, "num_scan_inputs": len(inputs)}
    model.graph.append(
        ir.node("Scan", inputs, attributes, outputs=outputs, version=model.opset_imports[""], name="rows")
    )
    model.graph.inputs.extend(inputs)
    model.graph.outputs.extend(outputs)
    return model
