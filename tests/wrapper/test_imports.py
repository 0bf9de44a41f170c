"""Imports point one way, wherever in a file they stand."""

import ast
from graphlib import TopologicalSorter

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


def test_db_knows_nothing_of_frameworks_or_subjects():
    for module in (name for name in SOURCES if name.startswith("pgweir.db")):
        for name in dependencies(module):
            assert not name.startswith(("django", "sqlalchemy")), module
            assert not name.startswith(("pgweir.compat.django", "pgweir.compat.sqlalchemy")), module
            if name.startswith("pgweir"):
                assert name.split(".")[1] in ("compat", "db", "errors", "text"), module
