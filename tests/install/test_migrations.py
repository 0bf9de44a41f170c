import hashlib
import os
import shutil
import subprocess
import sys

import pytest

from pgweir import SchemaMissing, Weir
from pgweir.schema import MIGRATIONS, latest_version, migrate
from scripts.build_migration import INSTALL, MIGRATION, RELEASED, migration_text
from tests.support import ROOT, Db, psql, schema_dump, wait_until

ALL = [path.stem for path in (*RELEASED, MIGRATION)]


def start_migrate(dsn):
    command = [sys.executable, "-m", "pgweir", "migrate", "--dsn", dsn]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def test_released_migrations_never_change():
    assert [hashlib.sha256(path.read_bytes()).hexdigest() for path in RELEASED] == [
        "c0c951939536a3a7c0095710dfe163a7ea6348509bb658d170da25a34bc61aeb"
    ]


def test_the_migration_was_made_from_the_current_sql():
    assert MIGRATION.read_text() == migration_text(), "run `make generated`"


def test_sql_and_migrations_build_the_same_schema(weir_cluster, weir_dsn, empty_dsn):
    psql(weir_cluster, empty_dsn, "-f", INSTALL)
    assert schema_dump(weir_cluster, empty_dsn) == schema_dump(weir_cluster, weir_dsn)


def test_migrating_again_applies_nothing(weir_dsn):
    assert migrate(weir_dsn) == []


def test_four_processes_migrate_at_once(empty_dsn):
    processes = [start_migrate(empty_dsn) for _ in range(4)]
    outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * 4
    assert sum("Applied" in output for output in outputs) == 1


def test_migrate_picks_up_after_the_printed_sql(weir_cluster, empty_dsn, cli):
    psql(weir_cluster, empty_dsn, input=cli("sql").stdout.encode())
    assert migrate(empty_dsn) == []
    assert cli("sql", "--after", latest_version()).stdout.strip() == ""


@pytest.mark.parametrize("moment", ["weir_private.credit_entries", "weir_retired"])
def test_a_killed_migration_is_finished_by_the_next(weir_cluster, weir_dsn, empty_dsn, moment):
    with Db.open(empty_dsn) as db:
        db.run(f"""
            create function stall() returns event_trigger language plpgsql as $$
            begin
              perform pg_advisory_xact_lock(1) from pg_event_trigger_ddl_commands()
              where object_identity = '{moment}';
            end $$;
            create event trigger stall on ddl_command_end execute function stall();
            select pg_advisory_lock(1)""")
        with start_migrate(empty_dsn) as process:
            wait_until(lambda: db.rows("select from pg_locks where not granted"))
            process.kill()
        db.run("select pg_advisory_unlock(1); drop function stall cascade")

    assert migrate(empty_dsn) == ALL
    assert schema_dump(weir_cluster, empty_dsn) == schema_dump(weir_cluster, weir_dsn)


def test_installing_from_an_odd_folder_as_a_user_without_a_name(empty_dsn, tmp_path):
    folder = tmp_path / "shop [v2] *?"
    shutil.copytree(ROOT / "pylib", folder)
    nameless = """if True:
        import pwd, sys
        pwd.getpwuid = {}.__getitem__
        import pgweir.cli
        assert "[v2]" in pgweir.__file__
        pgweir.cli.main(["migrate", "--dsn", sys.argv[1]])"""
    environment = {"PATH": os.environ["PATH"], "PYTHONPATH": str(folder)}
    subprocess.run([sys.executable, "-c", nameless, empty_dsn], env=environment, check=True)
    assert migrate(empty_dsn) == []


def test_a_role_that_is_no_superuser_installs(empty_dsn):
    with Db.open(empty_dsn) as db:
        role = f"owner_{db.info.dbname}"
        db.run(f"create role {role} login; grant create on database {db.info.dbname} to {role}")
    assert migrate(f"{empty_dsn}&user={role}") == ALL


def test_default_privileges_give_nothing_away(empty_dsn):
    with Db.open(empty_dsn) as db:
        for kind in ("tables", "functions", "schemas", "sequences"):
            db.run(f"alter default privileges grant all on {kind} to pg_monitor")
        migrate(empty_dsn)
        assert db.rows("select * from weir_private.granted") == []


def test_a_missing_schema_names_the_command(empty_dsn):
    with Weir(empty_dsn) as weir, pytest.raises(SchemaMissing, match="pgweir migrate"):
        weir.schema_version()


def test_an_older_schema_names_the_command(db, weir):
    db.run("drop function weir.configure")
    with pytest.raises(SchemaMissing, match="pgweir migrate"):
        weir.configure()


def test_a_newer_schema_keeps_serving(db, weir, weir_dsn):
    db.run("create or replace function weir.schema_version() returns integer return 99")
    assert migrate(weir_dsn) == []
    assert weir.schema_version() == 99


def test_the_django_app_installs_again_for_each_version_since_it_came():
    """Django runs a migration once, so a new schema version needs a new one."""
    migrations = (MIGRATIONS.parent / "contrib" / "django" / "migrations").glob("*.py")
    assert sum("InstallWeir()" in path.read_text() for path in migrations) == latest_version() - 1
