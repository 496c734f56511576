"""The compatibility promise: public names, signatures, flags and JSON keys change only on purpose."""

import ast
import inspect
from pathlib import Path

import policyrunner as pr
from tests.api.surface import reference


def test_the_surface_is_as_the_reference_records_it():
    recorded = (Path(__file__).parents[2] / "docs" / "api.md").read_text(encoding="utf-8")
    assert reference().splitlines() == recorded.splitlines(), "see tests/api/surface.py"


def test_type_checkers_see_every_lazy_name():
    imports = [
        node for node in ast.walk(ast.parse(inspect.getsource(pr))) if isinstance(node, ast.ImportFrom)
    ]
    assert {name.asname for node in imports for name in node.names if name.asname} == set(pr.__all__)
