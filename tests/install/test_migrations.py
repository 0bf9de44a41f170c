import subprocess
import sys

import pytest

from pgweir import SchemaMissing, Weir
from pgweir.schema import latest_version, migrate
from scripts.build_migration import INSTALL, MIGRATION, migration_text
from tests.support import Db, schema_dump, wait_until


def psql(cluster, dsn, *arguments, **options):
    command = [cluster.binaries / "psql", "-qX1", "-vON_ERROR_STOP=1", *arguments, dsn]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, text=True, **options)


def start_migrate(dsn):
    command = [sys.executable, "-m", "pgweir", "migrate", "--dsn", dsn]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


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
    psql(weir_cluster, empty_dsn, "-f", "-", input=cli("sql").stdout)
    assert migrate(empty_dsn) == []
    assert cli("sql", "--after", latest_version()).stdout.strip() == ""


@pytest.mark.parametrize(
    "moment",
    ["CREATE TABLE%yoyo_lock", "%CREATE TABLE%_yoyo_log", "%create function weir.grant_access"],
)
def test_a_killed_migration_is_finished_by_the_next(weir_cluster, weir_dsn, empty_dsn, moment):
    with Db.open(empty_dsn) as db:
        db.run(f"""
            create function stall() returns event_trigger language plpgsql as $$
            begin
              if current_query() like '{moment}%' then perform pg_advisory_xact_lock(1); end if;
            end $$;
            create event trigger stall on ddl_command_end execute function stall();
            select pg_advisory_lock(1)""")
        with start_migrate(empty_dsn) as process:
            wait_until(lambda: db.rows("select from pg_locks where not granted"))
            process.kill()
        db.run("select pg_advisory_unlock(1); drop function stall cascade")

    assert migrate(empty_dsn) == [MIGRATION.stem]
    assert schema_dump(weir_cluster, empty_dsn) == schema_dump(weir_cluster, weir_dsn)


def test_a_migration_that_was_applied_but_not_marked_is_not_applied_again(db, weir_dsn):
    db.run("delete from weir_private._yoyo_migration")
    db.run("insert into weir_private.yoyo_lock values (1, now(), 1)")
    assert migrate(weir_dsn) == []
    assert db.column("select migration_id from weir_private._yoyo_migration") == [MIGRATION.stem]


def test_a_role_that_is_no_superuser_installs(empty_dsn):
    with Db.open(empty_dsn) as db:
        role = f"owner_{db.info.dbname}"
        db.run(f"create role {role} login; grant create on database {db.info.dbname} to {role}")
    assert migrate(f"{empty_dsn}&user={role}") == [MIGRATION.stem]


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
    db.run("insert into weir_private.schema_versions values (99)")
    assert migrate(weir_dsn) == []
    assert weir.schema_version() == 99
