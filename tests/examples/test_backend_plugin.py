"""The example backend, built and installed as the separate package that it is."""

import importlib
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import policyrunner as pr
from policyrunner.policies.backends import testing
from policyrunner.policies.backends.registry import installed
from tests.support import cli, models

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "backend-plugin"
TAKEN = {
    name: testing.BackendSuite.models[name] for name in ("dense", "wide", "shared values", "convolution")
}


@pytest.fixture(scope="module", autouse=True)
def plugin(tmp_path_factory):
    """Builds the wheel offline, and unpacks it into a folder on the path, which is all that pip would do."""
    pytest.importorskip("setuptools", "77")
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(EXAMPLE, folder / "source")
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    (wheel,) = source.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder / "site")
        yield importlib.import_module("tiny_backend")
    del sys.modules["tiny_backend"]


class TestTiny(testing.BackendSuite):
    backend = "tiny"
    models = TAKEN


def test_the_entry_point_makes_it_known_to_every_command():
    assert "tiny" in installed()
    path = ROOT / "examples" / "policies" / "cartpole.onnx"
    assert pr.load(path, "tiny").backend == "tiny"
    done = cli.run("verify", path, "--env", "CartPole-v1", "--samples", 8)
    assert done.code == 0
    assert "tiny" in done.out


def test_it_claims_a_stand_in():
    model = models.model("(float[N, 2] x) => (float[N, 2] y) { h = Relu(x) y = example.Softsign(h) }")
    model.opset_import.add(domain="example", version=1)
    result = pr.load(model, "tiny").run({"x": np.float32([[3, -1], [1, 0]])})
    np.testing.assert_array_equal(result["y"], [[0.75, 0], [0.5, 0]])


def test_its_option_takes_effect(plugin):
    model = models.model(
        "(float[N, 2] x) => (float[N, 1] y) { y = MatMul(x, w) }", w=np.float32([[4097], [-4097]])
    )
    # Neither product fits float32, so only a wider sum gives their difference exactly.
    feeds = {"x": np.float32([[8193, 8191]])}
    assert pr.load(model, plugin.TinyBackend(precise=True)).run(feeds)["y"] == 2 * 4097
    assert pr.load(model, plugin.TinyBackend()).run(feeds)["y"] != 2 * 4097


def test_it_is_short_and_the_docs_show_all_of_it():
    source = (EXAMPLE / "tiny_backend.py").read_text(encoding="utf-8")
    assert len(source.splitlines()) < 100
    assert source in (ROOT / "docs" / "backends.md").read_text(encoding="utf-8")
