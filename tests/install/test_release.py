"""`make release`, in a copy of the repository, and upgrades to the releases that it leads to."""

import os
import shutil
import subprocess
import sys

import pytest

from pgweir.schema import latest_version
from tests.install.load import SET_UP
from tests.support import ROOT, Db, schema_dump


@pytest.fixture
def run(tmp_path):
    for name in ("migrations", "pylib", "scripts", "sql"):
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True)
    for name in (".gitignore", "CHANGELOG.md", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "pylib")}

    def run(*command):
        program = [sys.executable, "-m"] if command[0] != "git" else []
        return subprocess.check_output(
            [*program, *command], cwd=tmp_path, env=environment, text=True
        )

    run("git", "init", "--quiet")
    run("git", "config", "user.name", "test")
    run("git", "config", "user.email", "test@localhost")
    run("git", "add", "--all")
    run("git", "commit", "--message=All")
    return run


@pytest.mark.thorough
def test_later_releases_upgrade_and_lock_only_what_they_change(
    run, tmp_path, weir_cluster, weir_dsn, db, old_dsn, empty_dsn
):
    def locks_of_upgrade():
        with db.transaction():
            db.run(run("pgweir", "sql"))
            return db.column("""
                select distinct relation::regclass::text from pg_locks
                where pid = pg_backend_pid() and locktype = 'relation' and mode ~ '^(Share|Excl)'
                   or mode = 'AccessExclusiveLock' and relation is not null order by 1""")

    db.run(SET_UP)
    run("scripts.release", "9.0.0")
    assert 'version = "9.0.0"' in run("git", "show", "v9.0.0:pyproject.toml")
    assert f"## 9.0.0 (schema version {latest_version()})" in run(
        "git", "show", "HEAD:CHANGELOG.md"
    )
    assert locks_of_upgrade() == []
    run("scripts.build_citus")
    assert run("git", "status", "--porcelain") == ""

    run("scripts.release", "9.1.0")
    breakers = tmp_path / "sql" / "limits" / "breakers.sql"
    breakers.write_text(breakers.read_text().replace("\nbegin\n", "\nbegin  -- changed\n"))
    run("scripts.build_migration")
    assert locks_of_upgrade() == ["weir_private.breakers"]
    assert db.call("schema_version") == latest_version() + 2
    assert db.call("apply_transition", "traffic", "1", "close").ok

    for dsn in (old_dsn, empty_dsn):
        run("pgweir", "migrate", "--dsn", dsn)
    dumps = [schema_dump(weir_cluster, dsn, "--no-owner") for dsn in (old_dsn, empty_dsn)]
    assert dumps[0] == dumps[1]
    with Db.open(old_dsn) as upgraded:
        assert upgraded.call("schema_version") == latest_version() + 2


def test_a_release_needs_a_clean_tree(run, tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(subprocess.CalledProcessError):
        run("scripts.release", "9.0.0")
    assert run("git", "status", "--porcelain") == "?? notes.txt\n"
