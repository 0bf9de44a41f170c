"""The ways in which a limit could fail to hold on Citus, and on no single server."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import psycopg
import pytest
from psycopg.types.json import Jsonb

from pgweir import LockTimeout, Weir
from tests.citus.support import needs_citus, on_node
from tests.support import Db, race, raises, wait_until, waiters_for

pytestmark = needs_citus

BRIEF = timedelta(milliseconds=50)
CARELESS = """set citus.function_opens_transaction_block = off;
              set citus.select_opens_transaction_block = off;
              set citus.enable_local_execution = off"""
SPENDS = {
    "hit": "weir.try_spend_rate_limit('k', 10, '1 day')",
    "hits": """weir.try_spend_rate_limits('[{"key": "k", "max_hits": 10, "per": "1 day"}]')""",
    "deduction": "weir.try_deduct_credits('k', 1)",
    "transfer": "weir.try_transfer_credits('k', 'other', 1)",
    "lease": "weir.try_acquire_lease('k', '1 day', 10)",
}


@pytest.mark.parametrize("call", SPENDS)
@pytest.mark.parametrize("trigger", ["trigger", "deferred", "copy"])
def test_a_call_in_a_trigger_keeps_its_lock(db, weir_dsn, call, trigger):
    db.call("add_credits", "k", 10)
    kind = "constraint trigger" if trigger == "deferred" else "trigger"
    db.run(f"""
        set citus.enable_ddl_propagation = off;
        create table requests (n integer); create sequence admitted;
        create function spend() returns trigger language plpgsql as $$
        declare r record;
        begin
          r := {SPENDS[call]};
          if r.ok then perform nextval('admitted'); end if;
          return null;
        end $$;
        create {kind} spend after insert on requests
        {"initially deferred" if trigger == "deferred" else ""}
        for each row execute function spend()""")

    def request(rival, _):
        for _ in range(4):
            if trigger == "copy":
                with rival.cursor().copy("copy requests from stdin") as copy:
                    copy.write_row([1])
            else:
                rival.run("insert into requests values (1)")

    race(weir_dsn, 8, request)
    assert db.value("select last_value from admitted") == 10


@pytest.mark.parametrize("call", SPENDS)
@pytest.mark.parametrize("node", [0, 1, 2])
def test_no_setting_of_the_caller_lets_a_lock_go(db, nodes, weir_dsn, login, call, node):
    db.call("add_credits", "k", 10)

    def spend(rival, _):
        rival.run(CARELESS)
        return sum(rival.value(f"select ok from {SPENDS[call]}") for _ in range(4))

    dsn = on_node(nodes[node], weir_dsn, user=login("manage").info.user)
    assert sum(race(dsn, 8, spend)) == 10


@pytest.mark.parametrize(
    "setting", ["enable_local_execution = off", "task_assignment_policy = 'round-robin'"]
)
def test_no_setting_of_the_caller_makes_a_worker_call_on(db, nodes, login, near, setting):
    db.call("add_credits", near, 10)
    app, log = login("use"), nodes[1].folder / "server.log"
    start = log.stat().st_size
    for _ in range(6):
        with app.transaction():
            app.run(f"set local citus.propagate_set_commands = local; set local citus.{setting}")
            app.call("deduct_credits", near, 1)
    assert b"issuing" not in log.read_bytes()[start:]


@pytest.mark.parametrize("node", [1, 2])
def test_a_level_allows_no_more_on_a_worker(db, login, connect_to, node):
    db.call("add_credits", "u", 10)
    user = login("use").info.user
    app = connect_to(node, user=user)
    assert app.call("deduct_credits", "u", 1).balance == 9
    for statement in [
        "select weir.add_credits('u', 1)",
        "select weir.deduct_credits('u', 99, allow_overdraft => true)",
        "update weir_private.credit_owners set version = 0",
        "insert into weir_private.redacting values (pg_current_xact_id())",
        "select weir_node.answer('1', '0', 0)",
    ]:
        with raises("42501"):
            app.run(statement)

    nameable = """select proname from pg_proc
                  where has_function_privilege(oid, 'execute') and prosecdef and provolatile = 'v'
                    and pronamespace = 'weir_private'::regnamespace"""
    assert app.column(nameable) == []
    assert not connect_to(node, user=login(None).info.user).column("""
        select proname from pg_proc
        where has_function_privilege(oid, 'execute') and pronamespace::regnamespace::text ~ '^weir'
    """)
    db.call("revoke_access", user)
    with raises("42501"):
        app.call("deduct_credits", "u", 1)


@pytest.mark.parametrize("node", [0, 1])
def test_a_null_key_is_refused(db, connect_to, node):
    calls = db.column("""
        select format('select weir.%s(%s)', proname, (
          select string_agg('null::' || type::regtype, ', ') from unnest(proargtypes) type))
        from pg_proc
        where pronamespace = 'weir'::regnamespace and proargnames[1] in ('owner', 'key')
          and proname not in ('verify_credits', 'redact_credits')""")
    assert len(calls) > 50
    caller = connect_to(node)
    for call in calls:
        with raises("22023"):
            caller.run(call)


@pytest.fixture(params=[6, -6], ids=["worker ahead", "worker behind"])
def skew(request, weir_clock):
    weir_clock.each[1].set(weir_clock.now() + timedelta(seconds=request.param))


def test_every_way_to_a_rate_limit_has_one_clock(db, near, skew, connect_to, listings):
    limit = {"key": near, "max_hits": 10, "per": "5 seconds"}
    ways = [
        lambda: db.call("try_spend_rate_limit", near, 10, "5 seconds").ok,
        lambda: connect_to(2).call("try_spend_rate_limit", near, 10, "5 seconds").ok,
        lambda: db.call("try_spend_rate_limits", Jsonb([limit])).ok,
        lambda: db.call("spend_rate_limit_batch", Jsonb([limit]))["ok"],
        lambda: db.call("try_admit", {"rates": [limit]}).ok,
    ]
    for way in ways:
        db.call("reset_rate_limit", near)
        assert [way() for _ in range(10)] == [True] * 10
        db.run("call weir.sweep()")
        assert [other() for other in ways] == [False] * len(ways)
        assert not db.call("check_admission", {"rates": [limit]}).ok


def test_every_way_to_a_lease_or_a_hold_has_one_clock(db, near, skew):
    db.call("add_credits", near, 10)
    needs = {"credits": {"owner": near, "amount": 10}, "leases": [{"key": near}]}
    ticket = db.call("admit", needs, "5 seconds").ticket
    db.call("extend_admission", ticket, "5 seconds")
    db.run("call weir.sweep()")
    assert not db.call("try_acquire_lease", near, "5 seconds").ok
    assert not db.call("try_deduct_credits", near, 1).ok
    assert len(db.call("check_admission", needs).denials) == 2


def test_the_sweep_expires_nothing_early(db, near, weir_clock):
    db.call("add_credits", near, 10, expires_at=weir_clock.now() + timedelta(seconds=3))
    weir_clock.each[0].advance("6 seconds")
    db.run("call weir.sweep()")
    assert db.call("deduct_credits", near, 4).balance == 6


@pytest.mark.parametrize("node", [0, 1, 2])
def test_a_lock_timeout_reaches_the_worker(db, nodes, weir_dsn, near, far, connect_to, node):
    db.call("add_credits", near, 10), db.call("add_credits", far, 10)
    rival = connect_to(node)
    rival.run("set lock_timeout = '50ms'")
    with db.transaction(), Weir(on_node(nodes[node], weir_dsn), lock_timeout=BRIEF) as client:
        db.call("deduct_credits", near, 1)
        with raises("55P03"):
            rival.call("transfer_credits", far, near, 1)
        with pytest.raises(LockTimeout):
            client.credits(near).deduct(1)


def test_prepared_calls_and_others_share_a_transaction(db, near):
    db.call("add_credits", near, 100)
    db.run("set lock_timeout = '10s'")
    prepared = "select * from weir.deduct_credits(%s, 1)"
    for _ in range(8):
        db.execute(prepared, [near], prepare=True)
    with db.transaction(force_rollback=True):
        db.execute(prepared, [near], prepare=True)
        db.call("transfer_credits", near, "other", 1)
        db.execute(prepared, [near], prepare=True)
        assert db.value("select sum(amount) from weir.credit_entries where owner = %s", near) == 89
    assert db.call("credit_balance", near) == 92


def test_a_reader_sees_in_each_view_what_the_installer_does(db, login, near, far, weir_clock):
    db.call("configure_money", "wallet", "USD", 2), db.call("configure_credits", 0)
    for key in (near, far):
        db.call("set_allowance", key, 100), db.call("set_minimum_balance", key, -1)
        db.call("set_budget", key, [], 50), db.call("watch_budget", key, [], 1, "job")
        db.call("deduct_credits", key, 1, idempotency_key="k"), db.call("hold_credits", key, 1)
        db.call("watch_credits", key, 1, "job"), db.call("spend_rate_limit", key, 1, "1h")
        db.call("acquire_lease", key, "1h"), db.call("record_failure", key, "1h")
    reader = login("manage")  # the lowest level that sees every column
    views = db.column("""select relname from pg_class
                         where relnamespace = 'weir'::regnamespace and relkind = 'v'
                           and relname ~ '^(credit|budget|money|rate|leases|breakers|gauges)'""")
    assert len(views) == 16
    for view in views:
        seen = [sorted(map(str, role.rows(f"table weir.{view}"))) for role in (reader, db)]
        assert seen[0] == seen[1] != [], view


def test_a_charge_commits_only_with_the_rows_of_its_transaction(db, connect, near):
    """A serializable transaction can fail at its commit, after Citus has dealt with the workers."""
    db.run("create table orders (n integer)")
    db.call("add_credits", near, 10)
    first, second = connect("serializable"), connect("serializable")
    for one in (first, second):
        one.run("begin")
        one.run("insert into orders select count(*) from orders")
    second.call("deduct_credits", near, 1)
    first.run("commit")
    with raises("40001"):
        second.run("commit")
    assert db.call("credit_balance", near) == 10


def test_a_long_connection_does_not_grow(db, near, connect_to):
    """Citus 13.2 keeps a new local plan for each run of a generic one."""
    db.call("add_credits", near, 1000, expires_at="2999-01-01Z")
    db.call("watch_credits", near, 1, "job")

    def bytes_after_calls(caller):
        for _ in range(100):
            caller.call("deduct_credits", near, 1), caller.call("credit_balance", near)
            caller.call("spend_rate_limit", near, 1000, "1 day")
        return caller.value("select sum(used_bytes) from pg_backend_memory_contexts")

    for caller in (db, connect_to(1)):
        warm = bytes_after_calls(caller)
        assert bytes_after_calls(caller) < warm + 200_000


def test_transfers_between_nodes_deadlock_with_nothing_for_long(db, connect, near, far):
    db.call("add_credits", near, 10), db.call("add_credits", far, 10)
    first, second = connect(), connect()
    first.run("begin"), second.run("begin")
    first.call("deduct_credits", near, 1), second.call("deduct_credits", far, 1)
    with ThreadPoolExecutor(2) as pool:
        one = pool.submit(first.call, "deduct_credits", far, 1)
        wait_until(lambda: waiters_for(db, second))
        other = pool.submit(second.call, "deduct_credits", near, 1)
        assert other.exception().sqlstate == "40P01"
        assert one.result().ok


def test_no_credit_is_lost_when_a_worker_dies_during_transfers(db, nodes, weir_dsn):
    owners = [f"owner:{number}" for number in range(12)]
    for owner in owners:
        db.call("add_credits", owner, 1000)
    acknowledged, stop = [], threading.Event()

    def transfer(seed):
        dice = random.Random(seed)
        while not stop.wait(0.01):
            with suppress(psycopg.Error), Db.open(weir_dsn) as caller:
                while not stop.is_set():
                    key = str(dice.getrandbits(60))
                    caller.call("transfer_credits", *dice.sample(owners, 2), 7, key)
                    acknowledged.append(key)

    with ThreadPoolExecutor(4) as pool:
        callers = [pool.submit(transfer, seed) for seed in range(4)]
        try:
            for victim in nodes[1:] * 4:
                goal = len(acknowledged) + 20
                wait_until(lambda: len(acknowledged) > goal)  # noqa: B023
                victim.stop()
                victim.start()
        finally:
            stop.set()
    assert [caller.exception() for caller in callers] == [None] * 4

    with Db.open(weir_dsn) as auditor:
        in_doubt = "select result from run_command_on_workers('select gid from pg_prepared_xacts')"
        wait_until(lambda: auditor.column(in_doubt) == ["", ""])
        sides = dict(
            auditor.rows("""select description, count(*) from weir.credit_entries
                            where kind = 'transfer' group by description""")
        )
        assert set(sides.values()) == {2}
        assert set(acknowledged) <= set(sides)
        assert sum(auditor.call("credit_balance", owner) for owner in owners) == 12_000
        assert auditor.call_rows("verify_credits") == []
