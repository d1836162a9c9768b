"""Tests and benchmarks do not import each other. What both need is in random_models, which imports neither."""

import ast

import pytest
from helpers import ROOT

# pytest puts the tests' folder on the path, so its modules are imported by their bare names.
TESTS = {"tests"} | {path.stem for path in (ROOT / "tests").iterdir()}
FORBIDDEN = {"tests": {"benchmarks"}, "benchmarks": TESTS, "random_models": TESTS | {"benchmarks"}}


def imported_packages(path):
    modules = []
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            modules.append(node.module)
    return {module.partition(".")[0] for module in modules}


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_a_folder_imports_nothing_forbidden(folder):
    paths = list((ROOT / folder).rglob("*.py"))
    assert paths
    assert [path for path in paths if imported_packages(path) & FORBIDDEN[folder]] == []
