"""`pgweir distribute`, and what an operator does after it."""

import secrets
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from psycopg.conninfo import make_conninfo

from pgweir import OutcomeUnknown, SchemaMissing, Weir, WeirError
from pgweir.console import site
from pgweir.contrib.console import Operator
from pgweir.schema import distribute, install_sql, migrate, scripts
from scripts.check_plpgsql import PROBLEMS
from scripts.citus_nodes import HOST, Node
from scripts.migration.catalog import read_code
from tests.citus.support import SETTINGS, needs_citus, on_node
from tests.console.support import Visitor
from tests.install.load import traffic
from tests.listings import Listings, problems
from tests.support import ROOT, Db, psql, raises, wait_until
from tests.test_docs import run_examples

pytestmark = needs_citus

VIEWS = [
    *("credit_entries", "credit_holds", "credit_draws", "credit_requests", "credit_grants"),
    *("credit_allowances", "credit_budgets", "credit_watches", "credit_settings"),
    *("money_buckets", "rate_limits", "leases", "breakers"),
]
LEFTOVERS = "select from weir_private.retired_schemas"


def fill(db, key):
    db.call("set_allowance", key, 100), db.call("set_budget", key, [], 500)
    db.call("add_credits", key, 1000, "paid"), db.call("watch_credits", key, 1, "job")
    db.call("deduct_credits", key, 5, idempotency_key="k"), db.call("set_minimum_balance", key, -1)
    db.call("spend_rate_limit", key, 1, "1h"), db.call("record_failure", key, "1h")
    needs = {"credits": {"owner": key, "amount": 9}, "leases": [{"key": key}]}
    return db.call("admit", needs).ticket


def contents(db):
    return [sorted(map(str, db.rows(f"table weir.{view}"))) for view in VIEWS]


def findings(db):
    return [f.message for f in db.call_rows("check_health") if f.topic == "workers"]


def test_the_data_moves_and_work_in_flight_finishes(cluster_dsn, cli):
    migrate(cluster_dsn)
    with Db.open(cluster_dsn) as db:
        db.call("configure_money", "wallet", "USD", 2), db.call("configure_credits", 0)
        tickets = {key: fill(db, key) for key in "abcdefgh"}
        db.run("create view spent as select owner, sum(amount) from weir.credit_entries group by 1")
        db.run("analyze")
        before = contents(db), sorted(db.rows("table spent"))

        for _ in range(2):
            assert cli("distribute", "--dsn", cluster_dsn).returncode == 0
            assert migrate(cluster_dsn) == []
            assert (contents(db), sorted(db.rows("table spent"))) == before
        assert db.value("select pg_relation_size('weir_private.credit_entries')") == 0
        assert len({db.call("node_of", key) for key in tickets}) == 2
        for key, ticket in tickets.items():
            assert db.call("deduct_credits", key, 5, idempotency_key="k").replayed
            assert db.call("settle_admission", ticket, 7).balance == 1088
            assert not db.call("try_spend_rate_limit", key, 1, "1h").ok
        assert db.call_rows("verify_credits") == db.call_rows("check_health") == []


def test_calls_go_on_while_it_runs(cluster_dsn):
    migrate(cluster_dsn)
    stop, done = threading.Event(), []

    def work(weir, owner):
        weir.credits(owner).add(10**6)
        while not stop.is_set():
            weir.credits(owner).deduct(1), weir.credits(owner).transfer("pot", 1)
            weir.rate_limit(owner, 10**6, "1 day").spend(), weir.credits(owner).balance()
            weir.credits(owner).available(), weir.credits(owner).grants()
            done.append(owner)
        assert weir.credits(owner).balance() == 10**6 - 2 * done.count(owner)
        assert weir.rate_limit(owner, 10**6, "1 day").check().remaining == 10**6 - done.count(owner)

    with (
        Weir(cluster_dsn, lock_timeout=timedelta(minutes=1), attempts=50) as weir,
        ThreadPoolExecutor(4) as pool,
    ):
        callers = [pool.submit(work, weir, owner) for owner in "abcd"]
        try:
            for _ in range(2):
                goal = len(done) + 20
                wait_until(lambda: len(done) > goal or any(c.done() for c in callers))  # noqa: B023
                distribute(cluster_dsn)
                assert [f for f in weir.check_health() if f.topic == "workers"] == []
        finally:
            stop.set()
        assert [caller.exception() for caller in callers] == [None] * 4
        assert weir.credits("pot").balance() == len(done)


def test_the_installer_need_not_be_a_superuser(cluster_dsn, nodes):
    owner, app = (f"role_{secrets.token_hex(4)}" for _ in range(2))
    dsn = on_node(nodes[0], cluster_dsn, user=owner)
    with Db.open(cluster_dsn) as admin:
        admin.run(f"create role {owner} login; create role {app} login")
        admin.run(f"grant create on database {admin.info.dbname} to {owner}")
        psql(nodes[0], dsn, input=install_sql().encode())
        with pytest.raises(WeirError, match="run this as postgres"):
            distribute(dsn)
        distribute(cluster_dsn)
        owners = """select distinct proowner::regrole::text from pg_proc
                    where pronamespace::regnamespace::text ~ '^weir'"""
        assert admin.column(owners) == [owner]

    assert migrate(dsn) == []
    with Db.open(dsn) as db, Db.open(dsn, user=app) as user:
        db.call("grant_access", app, "manage")
        fill(user, "u")
        (
            db.call("configure_money", "wallet", "USD", 2),
            user.call("add_money", "u", 1, "USD", None, "wallet"),
        )
        db.call("watch_credits", "u", 1095, "job")
        assert user.call("deduct_credits", "u", 1).balance == 1094
        assert user.value("select count(*) from weir.jobs") == 1
        assert db.call("redact_credits", "u") == 1
        assert user.call_rows("check_health") == []


def test_a_database_that_the_last_release_distributed_upgrades_under_traffic(
    cluster_dsn, old_format, old_python, caplog
):
    for command in ("migrate", "distribute"):
        assert old_python(cluster_dsn, "-m", "pgweir", command).wait() == 0
    with Db.open(cluster_dsn) as db:
        db.call("configure_money", "usd", "USD", 2)
        db.call("add_money", "org", 5, "USD", None, "usd")
        asked = {"credits": {"owner": "org", "amount": 0, "bucket": "usd", "currency": "USD"}}
        ticket = db.call("admit", asked).ticket
        with traffic(db, cluster_dsn, old_format, old_python):
            assert migrate(make_conninfo(cluster_dsn, options="-c citus.log_remote_commands=off"))
        assert [r.message for r in caplog.records if r.name != "psycopg.pool"] == []
        wait_until(lambda: db.call("sweep_step") is not None and db.rows(LEFTOVERS) == [])
        assert db.call("settle_admission", ticket, 7)[2:5] == (5, 2, 0)
        code = read_code(db)
        old_python(cluster_dsn, "-m", "pgweir", "migrate").wait()
        assert read_code(db) == code
        assert problems(db) == db.call_rows("verify_credits") == []


@pytest.mark.parametrize("topology", ["citus, not from a template"])
def test_a_new_worker_is_closed_until_it_is_set_up(db, weir_dsn, login):
    app = login("use")
    for key in "abcdefgh":
        fill(db, key)
    with Node(SETTINGS) as new:
        with Db.open(new.dsn()) as server:
            server.run(f"create database {db.info.dbname}")
        with Db.open(on_node(new, weir_dsn)) as server:
            server.run("create extension citus")
        db.run("select citus_add_node(%s, %s)", HOST, new.port)
        db.run("select replicate_reference_tables('block_writes')")
        db.run(
            """select citus_move_shard_placement(
                 get_shard_id_for_distribution_column('weir_private.credit_owners', 'a'),
                 host, port, %s, %s) from weir.node_of('a')""",
            *(HOST, new.port),
        )
        assert app.call("deduct_credits", "a", 1).balance == 1094
        with Db.open(on_node(new, weir_dsn, user=app.info.user)) as visitor:
            with raises("42501"):
                visitor.call("add_credits", "a", 1)
            assert len(findings(db)) == 3

            distribute(weir_dsn)
            assert findings(db) == []
            with raises("42501"):
                visitor.call("add_credits", "a", 1)
            assert visitor.call("deduct_credits", "a", 1).balance == 1093
            assert len(app.rows("select * from weir.credit_allowances")) == 8


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("grant execute on function weir.add_credits to public", "other rights"),
        ("alter function weir_private.passes_guard cost 1", "other code"),
        ("drop function weir_private.open_account", "other code"),
        ("revoke usage on schema weir_private from public", "is not set up"),
    ],
)
def test_doctor_finds_a_worker_that_differs(weir_dsn, nodes, connect_to, cli, damage, message):
    connect_to(2, options="-c citus.enable_ddl_propagation=off").run(damage)
    done = cli("doctor")
    assert done.returncode == 1
    assert f"workers: problem: worker {HOST}:{nodes[2].port} " in done.stdout
    assert message in done.stdout
    distribute(weir_dsn)
    assert cli("doctor").returncode == 0


def test_doctor_says_who_waits_on_a_worker(db, weir_dsn, nodes, far):
    def waits():
        return [f.message for f in db.call_rows("check_health") if f.topic == "locks"]

    with Db.open(weir_dsn) as holder, Db.open(weir_dsn) as waiter, ThreadPoolExecutor(1) as pool:
        with holder.transaction():
            holder.call("add_credits", far, 1)
            waiting = pool.submit(waiter.call, "deduct_credits", far, 1)
            wait_until(waits)
            assert f":{nodes[2].port} says that process" in waits()[0]
        assert (waiting.result().balance, waits()) == (0, [])


def test_a_clock_that_is_off_and_a_worker_that_is_down(db, weir_dsn, nodes, far, connect_to):
    skewed = """create or replace function weir_private.now() returns timestamptz
                language sql return clock_timestamp() + interval '{} hour'"""
    for node, hours in ((1, 1), (2, -1)):
        connect_to(node, options="-c citus.enable_ddl_propagation=off").run(skewed.format(hours))
    clocks = [message.split(" s ")[1] for message in findings(db) if "has a clock" in message]
    assert sorted(clocks) == ["ahead of the coordinator's", "behind the coordinator's"]
    nodes[2].stop()
    try:
        assert any(f"{nodes[2].port} fails" in message for message in findings(db))
        with Weir(weir_dsn) as weir, pytest.raises(OutcomeUnknown):
            weir.credits(far).add(1)
    finally:
        nodes[2].start()


def test_a_reader_that_waits_for_the_move_gets_its_answer(cluster_dsn):
    migrate(cluster_dsn)
    with Db.open(cluster_dsn) as db, Db.open(cluster_dsn) as reader, ThreadPoolExecutor(1) as pool:
        fill(db, "u")
        moving = pool.submit(distribute, cluster_dsn)
        locks = """select count(*) from pg_locks where granted and mode = 'AccessExclusiveLock'
                   and relation = 'weir_private.credit_entries'::regclass"""
        wait_until(lambda: moving.done() or db.value(locks))
        assert reader.call("credit_balance", "u") == 1095
        moving.result()


def test_doctor_says_what_to_do_after_a_distribute_that_was_stopped(cluster_dsn):
    migrate(cluster_dsn)
    with Db.open(cluster_dsn) as db:
        with db.transaction():
            db.run(scripts.begin_sql())
            db.run(scripts.citus_sql("checks", *scripts.CITUS_CODE, "prepare"))
        assert ["to its end" in message for message in findings(db)] == [True, True]
        migrate(cluster_dsn)
        assert findings(db) == []


def test_it_changes_no_code_if_it_cannot_get_its_locks(cluster_dsn):
    migrate(cluster_dsn)
    with Db.open(cluster_dsn) as db:
        before = read_code(db)
        with db.transaction():
            db.call("add_credits", "u", 1)
            with pytest.raises(WeirError, match="keeps pgweir's tables in use"):
                distribute(cluster_dsn)
        assert read_code(db) == before


@pytest.mark.parametrize("into", ["a new cluster", "one server"])
def test_a_dump_restores(db, weir_dsn, nodes, cluster_dsn, listings, tmp_path, request, into):
    listings.define(publish={"costs": {"amount": 5, "owner": {"column": "user_id"}}})
    listings.add(1), fill(db, "1"), fill(db, "2")
    dsn = cluster_dsn if into == "a new cluster" else request.getfixturevalue("empty_dsn")
    dump, tools = tmp_path / "dump", nodes[0].binaries
    subprocess.run([tools / "pg_dump", "-Fc", f"-f{dump}", weir_dsn], check=True)
    local = make_conninfo(dsn, options="-c citus.enable_ddl_propagation=off")
    subprocess.run([tools / "pg_restore", f"-d{local}", dump], capture_output=True)
    (distribute if into == "a new cluster" else migrate)(dsn)

    with Db.open(dsn) as restored:
        assert contents(restored) == contents(db)
        assert Listings(restored).apply(1, "publish").ok
        assert restored.call("deduct_credits", "1", 1).balance == 1089
        assert restored.call_rows("check_health") == restored.call_rows("verify_credits") == []
        if into == "one server":
            assert not any("weir_node." in str(c.definition) for c in read_code(restored).values())


@pytest.mark.parametrize("command", ["migrate", "distribute", "doctor", "sweep"])
def test_a_command_on_a_worker_points_to_the_coordinator(nodes, weir_dsn, cli, command):
    done = cli(command, "--dsn", on_node(nodes[1], weir_dsn))
    assert done.returncode != 0
    assert "use the coordinator" in done.stderr


def test_a_cluster_that_is_not_ready_is_refused(cluster_dsn, nodes):
    with pytest.raises(SchemaMissing):
        distribute(cluster_dsn)
    migrate(cluster_dsn)
    with Db.open(cluster_dsn) as db:
        db.run(
            "select citus_set_node_property(%s, %s, 'shouldhaveshards', true)", HOST, nodes[0].port
        )
        with pytest.raises(WeirError, match="the coordinator takes shards"):
            distribute(cluster_dsn)
        db.run("select citus_remove_node(nodename, nodeport) from pg_dist_node where groupid > 0")
        with pytest.raises(WeirError, match="has no worker"):
            distribute(cluster_dsn)
        assert db.value("select to_regnamespace('weir_node')") is None


def test_the_examples_of_the_scaling_page_run(nodes, cluster_dsn, tmp_path):
    run_examples(ROOT / "docs" / "scaling.md", nodes[0], cluster_dsn, tmp_path)


def test_the_console_reads_every_node(db, login, weir_dsn):
    db.call("define_plan", {"name": "pro", "rates": {"calls": {"max_hits": 1, "per": "1h"}}})
    for key in "abcdefgh":
        fill(db, key), db.call("subscribe", key, "pro")
        db.call("admit", {"credits": {"owner": key}})
    with Weir(make_conninfo(weir_dsn, user=login("manage").info.user)) as weir:
        ann = Visitor(weir, lambda request: Operator("ann", may_act=True))
        for page in site.PAGES.keys() - {"job", "lifecycle", "subject"}:
            ann.reads(page, owner="a", plan="pro", amount=1, month="2030-01")
        assert ann.reads("limits", refusing=1).count("weir:plan:calls") == 8
        assert "Added 5" in ann.ask("add-credit", owner="a", amount=5)(reason="x").words
        (key,) = db.call("find_limit_keys", "weir:plan:calls:{a}")
        assert "Reset the rate" in ann.ask("reset-limit", kind="rate", key=key)().words


def test_plpgsql_check_passes_the_code_for_citus(db, nodes):
    if not db.rows("select from pg_available_extensions where name = 'plpgsql_check'"):
        pytest.skip("this PostgreSQL has no plpgsql_check")
    db.run("create extension plpgsql_check")
    by_hand = [row for row in db.rows(PROBLEMS) if row[0].startswith("weir_node.")]
    assert {row[0] for row in by_hand} == {"weir_node.install_code"}  # whose text has been dropped
