import hashlib
import json
import os
import shutil
import subprocess
import sys

import pytest

from pgweir import SchemaMissing, Weir
from pgweir.schema import install_sql, latest_version, migrate
from scripts.build_migration import MIGRATION, RELEASED, SQL, migration_text
from scripts.release import RELEASES
from tests.install.releases import every_format
from tests.install.tools import TOOLS, by_migrate, by_yoyo, pgweir, yoyo
from tests.support import ROOT, Db, first_always, psql, raises, schema_dump, wait_until

ALL = [path.stem for path in (*RELEASED, MIGRATION)]


def start_migrate(dsn):
    command = [sys.executable, "-m", "pgweir", "migrate", "--dsn", dsn]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def test_released_migrations_never_change():
    assert [hashlib.sha256(path.read_bytes()).hexdigest() for path in RELEASED] == [
        release["sha256"] for release in json.loads(RELEASES.read_text())
    ]


def test_the_migration_was_made_from_the_current_sql():
    assert MIGRATION.read_text() == migration_text(), "run `make generated`"


def test_the_history_of_migrations_builds_the_schema_of_a_fresh_install(
    weir_cluster, weir_dsn, empty_dsn
):
    psql(weir_cluster, empty_dsn, "-f", RELEASED[0])
    assert migrate(empty_dsn) == ALL[1:]
    assert schema_dump(weir_cluster, empty_dsn) == schema_dump(weir_cluster, weir_dsn)


@pytest.mark.parametrize("tool", first_always(3, TOOLS))
def test_each_tool_installs_in_one_step_and_the_others_pick_up(weir_cluster, empty_dsn, tool):
    with Db.open(empty_dsn) as db:
        db.run("""
            create function refuse() returns event_trigger language plpgsql as $$
            begin
              if to_regnamespace('weir_retired') is not null then raise 'replayed'; end if;
            end $$;
            create event trigger refuse on ddl_command_end execute function refuse()""")
        tool(weir_cluster, empty_dsn)
        code = "select array_agg(xmin::text order by oid) from pg_proc where proname = 'now'"
        before = db.value(code)
        for other in {by_migrate, by_yoyo, tool}:
            other(weir_cluster, empty_dsn)
        assert (db.call("schema_version"), db.value(code)) == (latest_version(), before)


def test_migrate_installs_what_sql_has(weir_cluster, weir_dsn, empty_dsn):
    psql(weir_cluster, empty_dsn, "-f", SQL / "install.sql")
    assert schema_dump(weir_cluster, empty_dsn) == schema_dump(weir_cluster, weir_dsn)


@pytest.mark.quick
@every_format
def test_yoyo_records_each_step_and_what_other_tools_applied(old_dsn, old_db, old_format):
    assert migrate(old_dsn) == ALL[old_format:]
    log = "select migration_id, operation from weir_migrations._yoyo_log order by created_at_utc"
    assert old_db.rows(log) == [
        (step, "mark" if number < old_format else "apply") for number, step in enumerate(ALL)
    ]
    assert yoyo(f"{old_dsn}&schema=weir_migrations", "list", "migrations").count("\nA ") == len(ALL)


def test_records_that_outlived_the_schema_do_not_count(db, weir_dsn):
    db.run("drop schema weir, weir_caller, weir_private cascade")
    assert migrate(weir_dsn) == ALL
    assert db.call("add_credits", "u", 1).ok


def test_a_project_adds_the_steps_of_the_package_to_its_own(empty_dsn, tmp_path):
    (tmp_path / "0001_welcome.sql").write_text(
        f"-- depends: {ALL[-1]}\nselect weir.add_credits('u', 5);"
    )
    yoyo(empty_dsn, "apply", tmp_path, "package:pgweir:migrations")
    with Db.open(empty_dsn) as db:
        assert db.call("credit_balance", "u") == 5
    assert migrate(empty_dsn) == []


def test_migrating_again_applies_nothing(weir_dsn):
    assert migrate(weir_dsn) == []


def test_four_processes_migrate_at_once(empty_dsn):
    processes = [start_migrate(empty_dsn) for _ in range(4)]
    outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * 4
    assert sum("Applied" in output for output in outputs) == 1


def test_a_printed_upgrade_runs_twice(weir_cluster, old_dsn, old_db, old_format):
    for _ in range(2):
        psql(weir_cluster, old_dsn, input=pgweir("sql", "--after", str(old_format)))
    assert old_db.call("schema_version") == latest_version()


def test_a_printed_upgrade_refuses_a_schema_from_before_its_start(empty_dsn):
    with Db.open(empty_dsn) as db, raises("55000", "schema_missing") as error:
        db.run(pgweir("sql", "--after", "1").decode())
    assert "is at version 0" in error.message


def test_the_callers_transaction_keeps_its_role_and_path(old_dsn, new_login):
    settings = "select current_user, current_setting('search_path')"
    with Db.open(new_login("noinherit in role installer")) as db, db.transaction():
        before = db.row(settings)
        db.run(install_sql())
        assert db.row(settings) == before


@pytest.mark.parametrize("moment", ["weir_private.credit_entries", "weir_migrations._yoyo_log"])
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
    db.run("create schema weir_node; create table weir_node.routes ()")  # as on Citus
    db.run("alter function weir_private.mend_schema rename to changed_since")
    assert migrate(weir_dsn) == []
    assert weir.schema_version() == 99
