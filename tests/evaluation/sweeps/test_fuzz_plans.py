"""Any plan, pattern, address or damaged database gives a result or one of our errors."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from policyrunner import PolicyRunnerError
from policyrunner.evaluation.report.boards import read_boards
from policyrunner.evaluation.studies.store import Store
from policyrunner.evaluation.sweeps import patterns
from policyrunner.evaluation.sweeps.crossing import cross
from policyrunner.evaluation.sweeps.plan import Env, Models, Plan, PlanOptions, parse_plan
from policyrunner.evaluation.workers import cluster
from tests.evaluation.sweeps import toy

SAMPLES = Path(__file__).parents[2] / "samples"
PIECES = [*"*?[]!-{}\\.é \0\n", "**", "a/", "{run}", "{step}", "{dir}", "{é}", "a", "1", ".onnx", "x" * 300]
paths = st.lists(st.sampled_from(PIECES), max_size=8).map(lambda pieces: "a" + "".join(pieces))
keys = st.sampled_from([key for kind in (Plan, Models, Env, PlanOptions) for key in kind.__struct_fields__])
values = st.recursive(
    st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.dates(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(keys | st.text(max_size=3), inner, max_size=4)
    ),
    max_leaves=8,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    (folder / "a").mkdir()
    for name in ("a1.onnx", "aa.onnx", "a/a1.onnx"):
        (folder / name).touch()
    return folder


@given(st.dictionaries(keys, values, max_size=4))
def test_tables(changes):
    with contextlib.suppress(PolicyRunnerError):
        assert parse_plan(tomli_w.dumps({"models": "a", "envs": "b", **changes}), "plan").episodes >= 1


@given(st.integers(0, 520), st.integers(0, 9), st.text("[]{}=.,'\"\\\n 0a#", max_size=5))
def test_edited_text(start, cut, inserted):
    text = (SAMPLES / "plan-v1.toml").read_text(encoding="utf-8")
    with contextlib.suppress(PolicyRunnerError):
        assert parse_plan(text[:start] + inserted + text[start + cut :], "plan").models


@given(paths)
def test_patterns(folder, pattern):
    with contextlib.suppress(PolicyRunnerError):
        for match in patterns.find(patterns.portable(pattern), folder):
            is_named = match.path == patterns.locate(patterns.portable(pattern), folder)
            assert match.path.is_file() or (is_named and match.path.is_dir())


@given(st.sampled_from(["a{step}.onnx", "{run}.onnx"]), st.sampled_from(Models.__struct_fields__[1:]), paths)
def test_settings_with_fields(folder, pattern, key, text):
    models = Models(pattern, **{key: [text] if key in ("set", "envs") else text})
    with contextlib.suppress(PolicyRunnerError):
        assert cross(Plan([models], [Env(toy.ID)]), folder / "plan.toml", "plan")


@given(
    st.lists(st.sampled_from(["local", "ray://", ":", "6379", "[", "]", "h", " ", "/", "\n", "@"])).map(
        "".join
    )
)
def test_addresses(address):
    with contextlib.suppress(PolicyRunnerError):
        assert "6379" in cluster.resolve(address)  # which only parses; nothing connects


@given(st.lists(st.tuples(st.floats(0, 1, exclude_max=True), st.integers(0, 255)), max_size=4), st.booleans())
def test_damaged_databases(folder, edits, truncated):
    data = bytearray((SAMPLES / "sweep-v1.sqlite").read_bytes())
    used = [place for place, byte in enumerate(data) if byte]
    for share, byte in edits:
        data[used[int(share * len(used))]] = byte
    (folder / "damaged.sqlite").write_bytes(data[: len(data) // 2] if truncated else data)
    with contextlib.suppress(PolicyRunnerError):
        boards, _ = read_boards([folder / "damaged.sqlite"])
        assert all(row.episodes for board in boards for row in board.rows)
    with contextlib.suppress(PolicyRunnerError), Store(folder / "damaged.sqlite") as store:
        for entry in store.entries():
            assert np.isin(
                store.result(entry, entry.seeds).endings, ["terminated", "truncated", "capped"]
            ).all()
