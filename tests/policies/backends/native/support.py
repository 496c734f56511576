"""Compiling small models with the native backend alone, and running them between guard zones."""

import platform

import numpy as np
import onnx
import onnx_ir as ir
import pytest

pytest.importorskip("llvmlite")

from policyrunner.policies.backends import Part
from policyrunner.policies.backends.native import NativeBackend, jit
from policyrunner.policies.backends.native.rows import RowBackend
from policyrunner.policies.compat import assert_allclose
from policyrunner.policies.compiler.render.llvm import Target
from tests.support.models import judge, model

GUARD = 256  # bytes on either side, all 0xFF: NaN to whatever reads them as floats


def _runnable(cpu, *features):
    if platform.machine() in ("x86_64", "AMD64") and all(map(jit.host().has, features)):
        return [Target(jit.host().triple, cpu, ",".join(f"+{feature}" for feature in features))]
    return []


class Wide(Target):
    """Gets the loops and tiles that are written for AVX-512. LLVM splits their vectors to fit the CPU."""

    vector_bytes, registers = 64, 32


class Neon(Target):
    """Likewise for aarch64."""

    vector_bytes, registers = 16, 32


# The host at each width whose code it can run: also with fewer registers, and with no FMA.
TARGETS = list(dict.fromkeys([jit.host(), jit.host().without_avx512(), *_runnable("x86-64", "sse2")]))
TARGETS += [
    kind(jit.host().triple, jit.host().cpu, jit.host().features)
    for kind in (Wide, Neon)
    if (kind.vector_bytes, kind.registers) != (jit.host().vector_bytes, jit.host().registers)
]
each_target = pytest.mark.parametrize(
    "target",
    TARGETS,
    ids=lambda target: f"{8 * target.vector_bytes}bit{'' if target.has_fma else '-unfused'}",
)


def typed(inputs, body, outputs="y", opset=20, **weights):
    """A model whose outputs' types and shapes are inferred."""
    proto = model(f"({inputs}) => ({outputs}) {{ {body} }}", opset, **weights)
    return onnx.shape_inference.infer_shapes(proto, strict_mode=True, data_prop=True)


def part_of(proto):
    imported = ir.from_proto(onnx.shape_inference.infer_shapes(proto, data_prop=True))
    for index, node in enumerate(imported.graph):
        node.name, node.version = f"n{index}", imported.opset_imports[""]
        for value in node.outputs:  # inference loses the name of the batch in a Reshape
            if value.shape is not None and sum(not isinstance(dim, int) for dim in value.shape) == 1:
                unnamed = [str(dim).startswith("unk") for dim in value.shape]
                value.shape = ir.Shape(
                    ["batch" if u else d for u, d in zip(unnamed, value.shape, strict=True)]
                )
    return Part("part", imported)


def compiled(proto, target=None, **options):
    """For this target, or else for the host at its full width, however tiny the model."""
    backend = NativeBackend(**options)
    backend.target_for = lambda outputs: target or jit.host()
    return backend.compile(part_of(proto))


def guarded_run(program, inputs):
    """The outputs, having checked that nothing around any array changed, and no input."""
    zones = []

    def guarded(nbytes):
        zones.append(np.full(nbytes + 2 * GUARD, 0xFF, np.uint8))
        return zones[-1][GUARD:-GUARD]

    def like(shape, dtype):
        return guarded(int(np.prod(shape)) * dtype.itemsize).view(dtype).reshape(shape)

    copies = [like(array.shape, array.dtype) for array in inputs]
    for copy, array in zip(copies, inputs, strict=True):
        copy[...] = array
    outputs = [like(spec.at(program.batch_of(inputs)), spec.dtype) for spec in program.outputs]
    run = program.bind(copies, outputs, guarded)
    run()
    first = [array.tobytes() for array in outputs]
    run()  # goes through the weights the other way round
    assert [array.tobytes() for array in outputs] == first
    assert all((zone[:GUARD] == 0xFF).all() and (zone[-GUARD:] == 0xFF).all() for zone in zones)
    assert [copy.tobytes() for copy in copies] == [array.tobytes() for array in inputs]
    return outputs


def random_inputs(program, batch, seed=0):
    rng = np.random.default_rng(seed)
    draws = {
        "f": lambda shape: rng.standard_normal(shape),
        "i": lambda shape: rng.integers(-3, 3, shape),
        "u": lambda shape: rng.integers(0, 256, shape),
        "b": lambda shape: rng.random(shape) < 0.5,
    }
    return [np.asarray(draws[spec.dtype.kind](spec.at(batch))).astype(spec.dtype) for spec in program.inputs]


def rows_of(specs, arrays, rows):
    pairs = zip(specs, arrays, strict=True)
    return [array if spec.batch_axis is None else array.take(rows, spec.batch_axis) for spec, array in pairs]


def bits(arrays):
    """The bytes of each, with every NaN the same: which NaN it is, no promise covers."""
    return [
        (np.where(x != x, x.dtype.type("nan"), x) if x.dtype.kind == "f" else x).tobytes() for x in arrays
    ]


def by_the_rule(proto, inputs):
    """The outputs for one row, from the statement of the arithmetic in numpy."""
    return RowBackend().compile(part_of(proto)).run(inputs)


def check(proto, target=None, batch=13, inputs=None, reference=judge, tolerance=2e-5):
    """The model agrees with the reference, and a row has the same bits in other batches and by the rule."""
    program = compiled(proto, target)
    inputs = random_inputs(program, batch) if inputs is None else inputs
    actual = guarded_run(program, inputs)
    expected = reference(proto, {spec.name: x for spec, x in zip(program.inputs, inputs, strict=True)})
    for spec, array in zip(program.outputs, actual, strict=True):
        assert_allclose(array, expected[spec.name], tolerance, tolerance, err_msg=spec.name, strict=True)
    batch = program.batch_of(inputs)
    for rows in (np.arange(0), [batch - 1], np.arange(batch)[::-2]):
        again = guarded_run(program, rows_of(program.inputs, inputs, rows))
        wanted = rows_of(program.outputs, actual, rows)
        assert [array.tobytes() for array in again] == [array.tobytes() for array in wanted]
    if (target or jit.host()).has_fma:
        alone = rows_of(program.inputs, inputs, [0])
        assert bits(guarded_run(program, alone)) == bits(by_the_rule(proto, alone))
    return program
