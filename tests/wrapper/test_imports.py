"""Imports point one way, wherever in a file they stand."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter

import pytest

from pgweir.calls.catalog import FUNCTIONS
from tests.support import ROOT

SOURCES = {
    ".".join(path.relative_to(ROOT / "pylib").with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "pylib" / "pgweir").rglob("*.py")
}


def imported(node):
    """The modules that the code under this node imports when it runs."""
    match node:
        case ast.If(test=ast.Name(id="TYPE_CHECKING")):
            for statement in node.orelse:
                yield from imported(statement)
        case ast.Import():
            yield from (alias.name for alias in node.names)
        case ast.ImportFrom():
            assert node.level == 0, "imports are absolute"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in SOURCES else node.module
        case ast.Call(func=ast.Name(id="import_module"), args=[ast.Constant(value=name)]):
            yield name
        case _:
            for child in ast.iter_child_nodes(node):
                yield from imported(child)


def packages_above(module):
    return {module.rsplit(".", depth)[0] for depth in range(1, module.count(".") + 1)}


def dependencies(module):
    """What it imports, and the packages that Python loads on the way, other than its own."""
    names = set(imported(ast.parse(SOURCES[module].read_text())))
    on_the_way = {package for name in names for package in packages_above(name)}
    return names | (on_the_way - packages_above(module) - {module})


def test_no_import_goes_in_a_circle():
    TopologicalSorter({module: dependencies(module) for module in SOURCES}).prepare()


SUBJECTS = {"admission", "credits", "denials", "lifecycles", "limits", "operations", "redactions"}
LEAVES = {"errors", "forks", "text"}
MAY_IMPORT = {
    "calls": set(),
    "db": {"calls", "compat"},
    "gathering": {"calls"},
    "blocks": {"calls"},
    **{subject: {"calls", "blocks", *SUBJECTS} for subject in SUBJECTS},
}


@pytest.mark.parametrize("package", sorted(MAY_IMPORT))
def test_a_package_imports_only_what_lies_below_it(package):
    for module in (name for name in SOURCES if name.split(".")[1:2] == [package]):
        for name in dependencies(module):
            assert not re.match(r"(pgweir\.compat\.)?(django|sqlalchemy)", name), module
            assert package == "db" or not name.startswith("psycopg"), module
            if name.startswith("pgweir"):
                assert name.split(".")[1] in {package, *LEAVES, *MAY_IMPORT[package]}, module


def test_only_the_client_and_the_adapters_reach_into_a_client():
    for module, path in SOURCES.items():
        if module.split(".")[1:2] in (["jobs"], ["middleware"], ["worker"], ["cli"], ["testing"]):
            assert not re.search(r"(?<!self)\._(executor|owned)\b", path.read_text()), module
            assert not dependencies(module) & {"pgweir.db.pools", "pgweir.db.owned"}, module


def test_db_and_gathering_know_no_function_by_name():
    names = "|".join(set(FUNCTIONS) - {"schema_version", "configure", "admit"})
    for module, path in SOURCES.items():
        if module.startswith(("pgweir.db", "pgweir.gathering")):
            assert not re.search(rf"\b(try_)?({names})\b", path.read_text()), module


def test_the_library_imports_on_a_system_without_forks():
    program = "import os; del os.fork, os.register_at_fork; import pgweir.contrib.web"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
