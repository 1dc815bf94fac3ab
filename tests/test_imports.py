"""Imports point one way, in the order that docs/architecture.md gives."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "bsem_stan"
CORE = [
    "_version",
    "_types",
    "errors",
    "priors",
    "data",
    "stan",
    "inference",
    "evidence",
    "workflow",
]
FAMILIES = ["sem", "roc", "mixed"]


def imported(path, nodes):
    """Return the package's top-level parts that `nodes` of the module's tree import."""
    found = (n for n in nodes(ast.parse(path.read_text())) if isinstance(n, ast.ImportFrom))
    names = (f"{node.module}.{name.name}".split(".") for node in found for name in node.names)
    return {name[1] for name in names if name[0] == "bsem_stan"}


@pytest.mark.parametrize("part", CORE[2:] + FAMILIES)
def test_a_part_imports_only_those_before_it(part):
    before = CORE[: CORE.index(part)] if part in CORE else CORE
    paths = [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]
    assert paths
    for path in paths:
        assert imported(path, lambda tree: tree.body) <= {*before, part}, path
        assert imported(path, ast.walk) & set(FAMILIES) <= {part}, path
