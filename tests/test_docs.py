"""Each page's examples run, in order, in a database and a folder of their own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from pgweir.db.dsn import connect
from scripts.build_reference import REFERENCE, reference_text
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
PRELUDE = """
import os as _os, pathlib as _pathlib, subprocess as _subprocess, sys as _sys
def _save(name, text):
    _pathlib.Path(name).parent.mkdir(parents=True, exist_ok=True)
    _pathlib.Path(name).write_text(text)
def _sql(text):
    _subprocess.run([_sys.argv[1], "-qXvON_ERROR_STOP=1", _os.environ["PGWEIR_DSN"]],
                    input=text, text=True, check=True)
def _console(text):
    for line in text.splitlines():
        _subprocess.run(line.removeprefix("$ "), shell=True, check=True)
"""


def steps_of(page):
    for language, title, text in BLOCK.findall(page.read_text()):
        if title:
            yield f"_save({title!r}, {text!r})"
        elif language == "python":
            yield text
        elif language in ("sql", "console"):
            yield f"_{language}({text!r})"


def run_examples(page, weir_cluster, weir_dsn, tmp_path):
    (tmp_path / "page.py").write_text("\n".join([PRELUDE, *steps_of(page)]))
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    subprocess.run(
        [sys.executable, "page.py", weir_cluster.binaries / "psql"],
        cwd=tmp_path,
        env={**os.environ, "PGWEIR_DSN": weir_dsn, "PATH": path},
        check=True,
    )


@pytest.mark.parametrize(
    "page", [p for p in PAGES if any(steps_of(p)) and p.stem != "scaling"], ids=lambda p: p.name
)
def test_the_examples_run(page, weir_cluster, weir_dsn, tmp_path):
    """Those of the scaling page need Citus, and run in tests/citus."""
    run_examples(page, weir_cluster, weir_dsn, tmp_path)


@pytest.mark.thorough
@pytest.mark.slow
def test_the_python_examples_pass_mypy(tmp_path):
    """Each page is one module, beside the files that its examples save."""
    for page in PAGES:
        blocks = [block for block in BLOCK.findall(page.read_text()) if block[0] == "python"]
        files = {title: text for _, title, text in blocks if title}
        files[f"page_{page.parent == ROOT}_{page.stem.replace('-', '_')}.py"] = "\n".join(
            text for _, title, text in blocks if not title
        )
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            with (tmp_path / name).open("x") as file:  # two pages must not save the same file
                file.write(text)
    options = [
        "--config-file=",
        "--check-untyped-defs",
        "--explicit-package-bases",
        "--disable-error-code=import-untyped",  # Celery has no types
        "--disable-error-code=var-annotated",  # nor have Django's fields, without its plugin
        f"--cache-dir={ROOT / '.mypy_cache' / 'docs'}",
    ]
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", *options, "."],
        cwd=tmp_path,
        env={**os.environ, "MYPYPATH": str(ROOT / "pylib")},
        capture_output=True,
        text=True,
    )
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for page in [*PAGES, ROOT / "CHANGELOG.md", *ROOT.glob("examples/*/README.md")]:
        for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists() and (not anchor or anchor in anchors(linked)), (page, target)


def test_the_sql_reference_is_current(weir_dsn):
    with connect(weir_dsn) as db:
        assert REFERENCE.read_text() == reference_text(db), "run `make generated`"


def test_every_definition_key_and_error_code_is_documented(db):
    documented = set(re.findall(r"`(\w+)`", "".join(page.read_text() for page in PAGES)))
    source = "".join(path.read_text() for path in (ROOT / "sql").rglob("*.sql"))
    codes = re.findall(r"(?:bad_argument|denial)\(\s*'(\w+[a-z])'", source)
    keys = db.column("select key from weir_private.grammar")
    assert set(codes + keys) - documented == set()
