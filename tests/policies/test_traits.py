"""The table of traits, held to the standard, to onnxruntime and to what the operators do."""

import re
import warnings

import numpy as np
import onnx
import pytest
from hypothesis import given, reject
from hypothesis import strategies as st
from onnx.backend.test.case.node import collect_testcases
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as OnnxruntimeLacksIt

import policyrunner as pr
from policyrunner.policies.analysis import Analysis
from policyrunner.policies.batching.rules import RULES
from policyrunner.policies.compat import older
from policyrunner.policies.graphs import traits
from policyrunner.policies.graphs.traits import TRAITS, having
from policyrunner.policies.limits import Limits
from policyrunner.policies.ops.kernels import tracer
from policyrunner.policies.ops.registry import OPERATORS
from tests.policies.backends.numpy.plans import imported
from tests.policies.ops.layers import RECIPES
from tests.support.models import judge, model
from tests.support.versions import skip_before

SCHEMAS = {schema.name: schema for schema in onnx.defs.get_all_schemas() if not schema.domain}


@pytest.fixture(scope="module")
def cases():
    """The standard's own examples of one node on ordinary tensors: (operator, inputs, outputs)."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the cases overflow on purpose
        found = collect_testcases(None)

    def arrays(items):
        return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in items]

    examples = [
        (case.model.graph.node[0].op_type, arrays(inputs), arrays(outputs))
        for case in found
        if len(case.model.graph.node) == 1 and "expanded" not in case.name
        if not (older("onnx", "1.21") and re.search("BFLOAT16|FLOAT[48]|INT4", case.name))  # given as others
        for inputs, outputs in case.data_sets
    ]
    return [
        (name, inputs, outputs)
        for name, inputs, outputs in examples
        if all(isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "biuf" for x in inputs + outputs)
    ]


def examples(cases, trait):
    names = having(trait)
    assert names & set(SCHEMAS) <= {name for name, _, _ in cases}, "the standard has no example of these"
    return [case for case in cases if case[0] in names]


def test_every_operator_has_a_row_and_every_row_an_operator():
    assert set(OPERATORS) <= set(TRAITS)
    assert sorted(" ".join(traits._ROWS.values()).split()) == sorted(TRAITS), "an operator stands twice"
    skip_before("onnx", "1.19", "lacks some of these operators")
    assert set(TRAITS) - set(OPERATORS) <= set(SCHEMAS)


def test_an_elementwise_operator_gives_the_broadcast_shape_and_has_a_batching_rule(cases):
    for name, inputs, (result,) in examples(cases, traits.ELEMENTWISE):
        operands = inputs[:1] if name == "CastLike" else inputs
        assert result.shape == np.broadcast_shapes(*(x.shape for x in operands)), name
    assert having(traits.ELEMENTWISE) <= set(RULES)


def test_reshapes_and_casts_keep_every_entry_in_its_place(cases):
    for name, (x, *_), (y,) in examples(cases, traits.RESHAPES):
        assert (y.dtype, y.tobytes()) == (x.dtype, x.tobytes()), name
    for name, (x, *_), (y,) in examples(cases, traits.CASTS):
        if x.dtype.isbuiltin == y.dtype.isbuiltin == 1:  # 8-bit floats saturate
            np.testing.assert_array_equal(y, x.astype(y.dtype), err_msg=name)


def test_what_rearranges_gives_only_entries_that_it_was_given(cases):
    for name, inputs, outputs in examples(cases, traits.REARRANGES):
        sources = np.concatenate([x.ravel() for x in (inputs if name == "Concat" else inputs[:1])])
        assert all(np.isin(y, sources).all() for y in outputs), name


def test_what_keeps_order_does(cases):
    for name, (x, *_), (y,) in examples(cases, traits.KEEPS_ORDER):
        assert (x.dtype, x.size) != (y.dtype, y.size) or x.tobytes() == y.tobytes(), name


def test_the_sampling_and_the_recurrent_operators_are_those_of_the_standard():
    def taking(attribute):
        return {name for name, schema in SCHEMAS.items() if attribute in schema.attributes}

    assert having(traits.SAMPLES) == taking("seed") - {"Dropout"}  # which is refused in training mode
    assert having(traits.RECURRENT) == taking("hidden_size")


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        (traits.RESHAPES | traits.CASTS, traits.KEEPS_ORDER),
        (traits.KEEPS_ORDER | traits.REARRANGES, traits.NO_ARITHMETIC),
        (traits.RECURRENT, traits.VARIES_WITH_BATCH),
        (traits.RECURRENT, traits.LAYER),
        (traits.LAYER, traits.USES_BLAS),
    ],
)
def test_a_trait_comes_with_those_that_it_implies(narrow, wide):
    assert having(narrow) <= having(wide)


@pytest.mark.parametrize("family", ["unary", "binary", "sloped", "variadic", "clip", "ranking", "padding"])
@given(data=st.data())
def test_an_exact_operator_has_the_bits_of_onnxruntime(family, data):
    layer = data.draw(RECIPES[family].filter(lambda layer: layer.operator in having(traits.EXACT)))
    proto, feeds = layer.model(), layer.feeds(19)
    try:
        expected = judge(proto, feeds)
    except OnnxruntimeLacksIt:
        reject()
    values = tracer(imported(proto).graph, limits=Limits())(feeds)
    for name, wanted in expected.items():
        np.testing.assert_array_equal(values[name], wanted, strict=True)


def test_a_quantised_product_is_a_layer():
    proto = model(
        "(uint8[1, 2] x) => (uint8[1, 2] y) { y = QLinearMatMul(x, s, z, w, s, z, s, z) }",
        s=np.float32(1),
        z=np.uint8(0),
        w=np.ones((2, 2), np.uint8),
    )
    assert not Analysis(pr.load(proto).one_row()).carries("y", "x")
