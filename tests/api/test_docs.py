"""The manual's examples run, and its links lead somewhere."""

import doctest
import importlib
import re
import shutil
import sys
import types
from pathlib import Path

import pytest

from policyrunner.policies.errors import MissingExtraError

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
OPTIONAL = {"pettingzoo", "envpool", "ale_py", "pandas", "ray", "pygame", "imageio_ffmpeg", "mujoco"}
LAYERS = ["tensors", "policies", "agents", "envs", "evaluation"]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```$", page.read_text(encoding="utf-8"), re.M | re.S)


def label(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.filterwarnings("ignore::policyrunner.PolicyRunnerWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=label)
def test_python_examples(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("manual")
    monkeypatch.setitem(sys.modules, "manual", module)
    for number, block in enumerate(blocks(page), 1):
        try:
            exec(compile(block, f"{label(page)}, example {number}", "exec"), vars(module))
        except ImportError as error:
            if isinstance(error, MissingExtraError) or error.name in OPTIONAL:
                pytest.skip(str(error))
            raise


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=label)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.S)
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


DOCTESTED = [
    ".".join(("policyrunner", *file.relative_to(ROOT).with_suffix("").parts)).removesuffix(".__init__")
    for layer in LAYERS
    for file in sorted((ROOT / layer).rglob("*.py"))
    if ">>> " in file.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("name", DOCTESTED)
def test_docstring_examples(name):
    assert doctest.testmod(importlib.import_module(name)).failed == 0


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_the_architecture_names_every_room_and_no_other(layer):
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    table = page.partition(f"### {layer}\n")[2].partition("\n#")[0]
    cells = re.findall(r"^\| (`.*?) \|", table, re.M)
    named = {name for cell in cells for name in re.findall(r"`(.*?)`", cell)}
    files = (file.relative_to(ROOT / layer).parts for file in (ROOT / layer).rglob("*.py"))
    assert named == {parts[0] + "/" * (len(parts) > 1) for parts in files} - {"__init__.py"}
