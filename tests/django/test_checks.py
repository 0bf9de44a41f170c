"""Shows each check in a project's checks.py as a test of its own.

Django's settings are global, so each project gets a process. The first of its tests starts that
process, which runs all the selected checks, and every test then reports its own outcome.
"""

import ast
import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest

from pgweir.testing import new_database
from tests.support import ROOT

HERE = Path(__file__).parent
PROJECTS = sorted(path.parent.name for path in HERE.glob("*/checks.py"))
MAKING_THEIR_MIGRATIONS = {"market"}

pytestmark = pytest.mark.quick


def checks_of(project):
    """Django's ids for a project's checks. Only its own process can import them."""
    source = ast.parse((HERE / project / "checks.py").read_text())
    classes = {node.name: node for node in source.body if isinstance(node, ast.ClassDef)}
    return [
        f"{project}.checks.{name}.{member}"
        for name, node in classes.items()
        if node.bases  # A class without any is a mixin.
        for member in dict.fromkeys(members(node, classes))
        if member.startswith("test")
    ]


def members(node, classes):
    """The names that a class defines, or inherits from the other classes of its file."""
    for base in map(ast.unparse, node.bases):
        if base in classes:
            yield from members(classes[base], classes)
    for statement in node.body:
        match statement:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.Assign([ast.Name(name)]):
                yield name


def run_checks(project, checks, dsn, folder):
    """Runs them in a copy of the projects, with warnings as errors, and returns the report."""
    shutil.copytree(HERE, folder, dirs_exist_ok=True)
    variables = {
        "SHOP_DSN": dsn,
        "MARKET_DSN": dsn,
        "PGWEIR_DSN": dsn,
        "DJANGO_SETTINGS_MODULE": f"{project}.settings",
        "PYTHONPATH": f"{ROOT / 'pylib'}:{ROOT / 'examples' / 'marketplace'}",
        "CHECKS_WANTED": " ".join(checks),
        "CHECKS_REPORT": str(folder / "report.json"),
    }

    def django(*arguments):
        command = [sys.executable, "-Werror", "-Wignore::ResourceWarning", "-m", "django"]
        subprocess.run([*command, *arguments], cwd=folder, env=os.environ | variables, check=True)

    if project in MAKING_THEIR_MIGRATIONS:
        django("makemigrations", project)
    django("test", f"{project}.checks", "--testrunner=reporting.Runner", "--buffer", "--noinput")
    return json.loads((folder / "report.json").read_text())


@pytest.fixture(scope="session")
def report_of(request, weir_cluster, tmp_path_factory):
    """Gives a project's report, or None if its process failed."""
    tests = [item for item in request.session.items if getattr(item, "function", None) is test]
    selected = {item.callspec.params["check"] for item in tests}

    @cache
    def report_of(project):
        checks = selected.intersection(checks_of(project))
        with new_database(weir_cluster) as name, suppress(subprocess.CalledProcessError):
            folder = tmp_path_factory.mktemp(project)
            return run_checks(project, checks, weir_cluster.dsn(name), folder)

    return report_of


def failures(report, check):
    """Those of the check and its subtests, and those that belong to no check, as a set-up's."""
    for failed, text in report["failed"]:
        name = failed.partition(" ")[0]
        if name == check or not name.startswith(check.partition(".")[0] + "."):
            yield f"{failed}\n{text}"


@pytest.mark.parametrize(
    ("project", "check"),
    [
        pytest.param(
            project,
            check,
            id=check.replace(".checks", "", 1),
            marks=pytest.mark.xdist_group(project),
        )
        for project in PROJECTS
        for check in checks_of(project)
    ],
)
def test(report_of, project, check):
    report = report_of(project)
    assert report, f"Django failed; see the output of the first test of {project}"
    if found := list(failures(report, check)):
        pytest.fail("\n".join(found), pytrace=False)
    assert set(report["found"]) == set(checks_of(project)), "checks_of misreads checks.py"
    if check in report["skipped"]:
        pytest.skip(report["skipped"][check])
    assert check in report["passed"]
