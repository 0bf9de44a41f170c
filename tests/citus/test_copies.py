"""Each shard's copy of the code: that it is used, and that it is safe while shards move."""

import threading
from contextlib import suppress

import psycopg
import pytest
from psycopg.conninfo import make_conninfo
from psycopg.types.json import Jsonb

from pgweir import Weir
from pgweir.gathering import workers
from pgweir.schema import distribute, migrate
from tests.citus.support import misplaced_rows, needs_citus, on_node, remote_commands
from tests.support import Db, raises, wait_until

pytestmark = needs_citus

PLAN = {
    "name": "pro",
    "allowances": {"default": {"amount": 1000}},
    "budgets": [{"each": "key:", "max": 900}],
    "rates": {"calls": {"max_hits": 3, "per": "1h", "each": "key:"}},
    "slots": {"streams": {"max": 2}},
}
SHARD_OF_BREAKERS = "select get_shard_id_for_distribution_column('weir_private.breakers', %s::text)"
UNGUARDED = """
    create or replace function weir_node.is_answering() returns boolean language sql return true"""


def admit(db, owner, **more):
    request = {"credits": {"owner": owner, "amount": 10, "spender": ["key:1"]}, **more}
    return db.call("try_admit", Jsonb(request))


def shard_of(db, key):
    return db.value(
        "select get_shard_id_for_distribution_column('weir_node.routes', %s::text)", key
    )


def move(db, key, nodes, mode="force_logical"):
    """Moves the key's shard to the other worker."""
    source, target = nodes[1:] if db.call("node_of", key).port == nodes[1].port else nodes[:0:-1]
    db.run(
        "select citus_move_shard_placement(%s, '127.0.0.1', %s, '127.0.0.1', %s, %s)",
        *(shard_of(db, key), source.port, target.port, mode),
    )


def split(db, key):
    db.run(
        "select isolate_tenant_to_new_shard('weir_node.routes', %s::text, 'CASCADE', %s)",
        *(key, "block_writes"),
    )


def test_a_request_under_a_plan_stays_on_its_owners_worker(db, near, login, connect_to):
    db.call("define_plan", PLAN), db.call("subscribe", near, "pro")
    worker = connect_to(1, user=login("use").info.user)
    with remote_commands(worker) as sent:
        worker.run("set citus.log_local_commands = on")
        planned = []
        worker.add_notice_handler(lambda notice: planned.append(notice.message_primary))
        ticket = admit(worker, near, costs={"calls": 2}).ticket
        worker.call("report_usage", ticket, 3), worker.call("extend_admission", ticket)
        assert worker.call("settle_admission", ticket, 4, Jsonb({"calls": 1})).balance == 996
    assert sent == []
    assert [command for command in planned if "weir_node.routes" not in command] == []


def test_a_shared_key_on_another_node_is_forwarded(db, near, far, connect_to):
    db.call("add_credits", near, 100)
    rates = [{"key": far, "max_hits": 1, "per": "1h"}]
    assert [admit(connect_to(1), near, rates=rates).ok for _ in range(2)] == [True, False]
    assert misplaced_rows(db) == {}


def test_what_a_plan_has_used_survives_the_move_to_citus(cluster_dsn):
    migrate(cluster_dsn)
    with Db.open(cluster_dsn) as db:
        db.call("define_plan", PLAN), db.call("subscribe", 'o "1"', "pro")
        first, _ = (admit(db, 'o "1"').ticket for _ in range(2))
        distribute(cluster_dsn)
        assert admit(db, 'o "1"').denials[0]["code"] == "lease_held"
        db.call("settle_admission", first, 1)
        db.call("settle_admission", admit(db, 'o "1"').ticket, 1)
        assert admit(db, 'o "1"').denials[0]["code"] == "rate_limited"


def test_the_check_of_rows_finds_one_in_the_wrong_shard(db, near, far, connect_to):
    table = f"weir_private.breakers_{db.value(SHARD_OF_BREAKERS, near)}"
    connect_to(1).run(f"insert into {table} values (%s, 1, now(), now())", far)
    assert misplaced_rows(db) == {"weir_private.breakers": 1}
    connect_to(1).run(f"delete from {table}")


CONFLICTS = (psycopg.errors.SerializationFailure, psycopg.errors.DeadlockDetected)


def deduct_through_moves(db, nodes, dsn, owner, isolation, failures=CONFLICTS):
    """How many deductions were confirmed, and how many the ledger has."""
    stopping, confirmed = threading.Event(), []

    def deduct(node):
        with Db.open(on_node(node, dsn)) as caller:
            caller.run(f"set default_transaction_isolation = '{isolation}'")
            while not stopping.is_set():
                with suppress(*failures):
                    with caller.transaction():
                        caller.run("select pg_sleep(0.002)")  # so that its snapshot is old
                        caller.call("deduct_credits", owner, 1)
                    confirmed.append(1)

    db.call("add_credits", owner, 10**6)
    callers = [threading.Thread(target=deduct, args=[node]) for node in (*nodes, *nodes[1:])]
    for caller in callers:
        caller.start()
    try:
        for mode in ("force_logical", "block_writes"):
            enough = len(confirmed) + 10
            wait_until(lambda: len(confirmed) > enough)  # noqa: B023
            move(db, owner, nodes, mode)
    finally:
        stopping.set()
        for caller in callers:
            caller.join()
    return len(confirmed), 10**6 - db.call("credit_balance", owner)


@pytest.mark.parametrize("isolation", ["read committed", "repeatable read", "serializable"])
def test_no_write_is_lost_or_doubled_while_its_shard_moves(db, nodes, weir_dsn, near, isolation):
    confirmed, stored = deduct_through_moves(db, nodes, weir_dsn, near, isolation)
    assert (stored, db.call_rows("verify_credits"), misplaced_rows(db)) == (confirmed, [], {})


def test_without_the_guard_writes_are_lost(db, nodes, weir_dsn, near, connect_to):
    """A node that takes every call for a forwarded one neither locks nor enlists."""
    for node in (1, 2):
        connect_to(node, options="-c citus.enable_ddl_propagation=off").run(UNGUARDED)
    failures = (*CONFLICTS, psycopg.errors.UniqueViolation)  # an entry's id may be given out twice
    confirmed, stored = deduct_through_moves(db, nodes, weir_dsn, near, "read committed", failures)
    assert stored < confirmed


@pytest.mark.parametrize("change", ["move", "split"])
def test_an_old_snapshot_cannot_write_to_a_shard_that_has_gone(db, nodes, near, connect_to, change):
    db.call("add_credits", near, 10)
    with (worker := connect_to(1)).transaction(force_rollback=True):
        worker.run("set transaction isolation level repeatable read; select 1")
        move(db, near, nodes, "block_writes") if change == "move" else split(db, near)
        with raises("40001"):
            worker.call("deduct_credits", near, 1)


def test_a_shard_that_was_split_works_until_it_has_its_copy(db, weir_dsn, near, connect_to):
    db.call("define_plan", PLAN), db.call("subscribe", near, "pro")
    split(db, near)
    for lacks_copies in (True, False):
        worker = connect_to(1)
        assert worker.call("settle_admission", admit(worker, near).ticket, 1).charged == 1
        findings = db.column("select message from weir.check_health() where topic = 'workers'")
        assert [f.split(maxsplit=2)[2][:14] for f in findings] == [
            "lacks the code"
        ] * 2 * lacks_copies
        distribute(weir_dsn)
    assert (db.call("credit_balance", near), misplaced_rows(db)) == (998, {})


def test_a_client_calls_its_keys_worker_and_follows_a_move(db, nodes, weir_dsn, near, monkeypatch):
    def clients():
        """How many connections of the client each worker has."""
        counting = "select count(*) from pg_stat_activity where application_name = 'routed'"
        return [each.value(counting) for each in watchers]

    monkeypatch.setattr(workers, "MAP_SECONDS", 0)
    with (
        Weir(make_conninfo(weir_dsn, application_name="routed"), route=True) as weir,
        Db.open(nodes[1].dsn()) as first,
        Db.open(nodes[2].dsn()) as second,
    ):
        watchers = first, second
        (credits := weir.credits(near)).add(10)
        with weir.admit(credits, 5) as ticket:
            ticket.used = 2
        assert (credits.balance(), clients()) == (8, [1, 0])
        move(db, near, nodes, "block_writes")
        assert (credits.balance(), clients()) == (8, [1, 1])
