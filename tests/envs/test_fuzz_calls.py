import contextlib

from hypothesis import given
from hypothesis import strategies as st

import policyrunner as pr
from policyrunner.envs.calls import parse_kwargs, parse_wrapper
from policyrunner.envs.players import parse_policies
from policyrunner.envs.source import EnvSource

PIECES = [
    *"()[]{}'\"=,:.*-\\ \n\0\ud800",
    "a",
    "k=",
    "1",
    "1e999",
    "true",
    "lambda",
    "9" * 5000,
    "(" * 300,
    "-" * 9000,
]
TEXT = st.text() | st.lists(st.sampled_from(PIECES)).map("".join)
LITERALS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


@given(TEXT)
def test_any_text_gives_a_result_or_our_error(text):
    for parse, argument in [
        (parse_kwargs, [text]),
        (parse_kwargs, [f"key={text}"]),
        (parse_wrapper, text),
        (parse_wrapper, f"module:Class({text})"),
        (lambda pairs: parse_policies("model.onnx", pairs), [text]),
        (EnvSource, text.replace(":", "")),  # with a colon, it would name a module to import
    ]:
        with contextlib.suppress(pr.PolicyRunnerError):
            assert parse(argument) is not None


@given(LITERALS)
def test_a_literal_comes_through_unchanged(value):
    assert parse_kwargs([f"key={value!r}"]) == {"key": value}
    call = parse_wrapper(f"a.b:C({value!r}, key={value!r})")
    assert (call.args, call.kwargs) == ((value,), {"key": value})
    assert parse_wrapper(str(call)) == call
