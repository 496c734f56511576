import contextlib
import json

import onnx
from hypothesis import example, given
from hypothesis import strategies as st

import policyrunner as pr
from tests.support import models

MODEL = models.mlp(2, 2, last="Tanh")
onnx.helper.set_model_props(MODEL, {"key": "value"})
DATA = MODEL.SerializeToString()


@given(st.lists(st.tuples(st.integers(0, len(DATA) - 1), st.integers(0, 255)), min_size=1, max_size=3))
@example([(DATA.index(b"Gemm"), 0xFF)])
@example([(DATA.index(b"obs"), 0xFF)])
@example([(DATA.rindex(b"obs"), 0xFF)])
@example([(DATA.index(b"value"), 0xFF)])
@example([(DATA.rindex(b"N"), 0xFF)])
def test_a_damaged_model_is_described_in_every_form_or_refused(changes):
    data = bytearray(DATA)
    for place, byte in changes:
        data[place] = byte
    with contextlib.suppress(pr.PolicyRunnerError):
        found = pr.inspect(bytes(data), backend="numpy")
        assert found.sha256 in str(found)
        assert found.sha256 in json.dumps(found.to_dict())
        assert found.sha256 in found.to_html()
