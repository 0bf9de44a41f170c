"""Where a call runs, and that the way there changes nothing."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from psycopg.conninfo import make_conninfo
from psycopg.types.json import Jsonb

from pgweir import AsyncWeir, InsufficientCredits, RateLimitExceeded, Weir
from tests.citus.support import needs_citus, on_node, remote_commands
from tests.support import raises

pytestmark = needs_citus

WRITES = {
    "add_credits": [1],
    "deduct_credits": [1],
    "deduct_money": [1, "USD"],
    "hold_credits": [1],
    "capture_hold": [2],
    "set_allowance": [10],
    "set_budget": [[], 10],
    "spend_rate_limit": [9, "1h"],
    "acquire_lease": ["1h"],
    "record_failure": ["1h"],
}
READS = {
    "credit_balance": [],
    "credit_total": [],
    "credit_statement": [],
    "check_deduction": [1],
    "check_rate_limit": [9, "1h"],
    "check_breaker": [1],
}


@pytest.fixture
def funded(db, near):
    db.call("configure_money", "default", "USD", 0)
    db.call("add_credits", near, 100, expires_at="2999-01-01Z"), db.call("hold_credits", near, 5)


@pytest.mark.parametrize(
    ("node", "write", "read"),
    [
        (0, ["BEGIN", "WITH", "PREPARE", "COMMIT"], ["SELECT"]),
        (1, [], []),
        (2, ["BEGIN", "WITH", "COMMIT"], ["SELECT"]),
    ],
    ids=["coordinator", "its worker", "other worker"],
)
def test_a_call_on_one_key_runs_wholly_on_its_node(near, funded, connect_to, node, write, read):
    caller = connect_to(node)
    for name, arguments in (WRITES | READS).items():
        with remote_commands(caller) as sent:
            caller.call_rows(name, near, *arguments)
        assert [command.split()[0] for command in sent] == (write if name in WRITES else read), name


def test_a_run_of_deductions_is_one_call_on_the_node(db, near, funded):
    calls = [{"call": "try_deduct_credits", "owner": near, "amount": 1}] * 50
    with remote_commands(db) as sent:
        assert db.call_rows("run_calls", Jsonb(calls))[-1][0]["balance"] == 50
    assert sum("weir_node.answer" in command for command in sent) == 1


def test_calls_wait_for_no_other_key_of_their_shard(db, connect, near, funded):
    calls = [{"call": "try_deduct_credits", "owner": near, "amount": 1}] * 5
    hits = [{"key": key, "max_hits": 9, "per": "1h"} for key in (near, "other")]
    caller = connect(options="-c statement_timeout=30s")
    with db.transaction():
        for neighbour in "abcdefghijklmnop":
            db.call("add_credits", neighbour, 1), db.call("spend_rate_limit", neighbour, 1, "1h")
        answers = caller.call_rows("run_calls", Jsonb(calls))
        answers += caller.call_rows("spend_rate_limit_batch", Jsonb(hits))
    assert [answer["ok"] for (answer,) in answers] == [True] * 7


def test_the_python_clients_work_on_a_worker(db, nodes, weir_dsn, login, near, far):
    db.call("add_credits", near, 50), db.call("add_credits", far, 50)

    async def spend():
        dsn = on_node(nodes[1], weir_dsn, user=login("use").info.user)
        async with AsyncWeir(dsn) as weir:
            deductions = [weir.credits(owner).deduct(1) for owner in [near, far] * 60]
            hits = [weir.rate_limit(key, 9, "1h").spend() for key in [near, far] * 20]
            return await asyncio.gather(*deductions, *hits, return_exceptions=True)

    answers = asyncio.run(spend())
    assert sum(isinstance(answer, InsufficientCredits) for answer in answers) == 20
    assert sum(isinstance(answer, RateLimitExceeded) for answer in answers) == 22
    assert sum(not isinstance(answer, Exception) for answer in answers) == 118


@pytest.mark.parametrize("node", [0, 1, 2])
def test_a_watch_enqueues_its_job_in_the_same_transaction(db, login, near, connect_to, node):
    db.call("add_credits", near, 10), db.call("watch_credits", near, 5, "top_up")
    caller = connect_to(node, user=login("use").info.user)
    caller.run("set weir.watch_jobs = '[]'")  # which must not swallow the job
    with caller.transaction(force_rollback=True):
        caller.call("deduct_credits", near, 6)
    assert db.rows("select from weir.jobs") == []
    caller.call("deduct_credits", near, 7)
    assert db.rows("select job, args -> 'balance' from weir.jobs") == [("top_up", 3)]


def test_arguments_and_results_arrive_whatever_the_settings(db, near, weir_clock):
    text = """it's "a" \\ (b, c) {d} %s $1 -- \n"""
    expiry = datetime(2999, 2, 3, 4, 5, 6, 789, tzinfo=UTC)
    db.run("""set datestyle = 'SQL, DMY'; set intervalstyle = sql_standard;
              set timezone = 'Asia/Kolkata'; set extra_float_digits = -15""")
    db.run(
        "select weir.add_credits(%s, 9, %s, metadata => %s, expires_at => %s)",
        *(near, text, {text: None}, expiry),
    )
    lease = db.value("select to_jsonb(l) from weir.acquire_lease(%s, 'P1DT-1.5S') l", near)
    db.run("reset all")
    grant = db.row("select * from weir.credit_grants")
    assert (grant.description, grant.metadata, grant.expires_at) == (text, {text: None}, expiry)
    assert db.call("credit_statement", near).description == text
    lasts = datetime.fromisoformat(lease["expires_at"]) - weir_clock.now()
    assert lasts == timedelta(days=1, seconds=-1.5)


def test_a_lifecycle_charges_spends_and_rolls_back(db, listings, login):
    rules = {
        "costs": {"amount": 30, "owner": {"column": "user_id", "prefix": "user:"}},
        "rate_limits": [{"max_hits": 2, "per": "1 hour", "scope": "actor"}],
        "rollback_within": "1 hour",
    }
    listings.define(publish=rules)
    listings.add(1, 2, 3)
    db.call("add_credits", "user:1", 40)
    listings.db = login("use")
    db.run(f"grant all on listings to {listings.db.info.user}")

    assert listings.attempt(1, "publish", actor="ann") == []
    assert listings.attempt(2, "publish", actor="ann") == ["insufficient_credits"]
    assert listings.undo(1, actor="ann") == []
    assert listings.attempt(2, "publish", actor="ann") == []
    db.call("add_credits", "user:1", 30)
    assert listings.attempt(3, "publish", actor="ann") == ["rate_limited"]
    assert db.call("credit_balance", "user:1") == 40


def test_a_redaction_reaches_both_nodes_and_the_ledger_stays_append_only(db, near, far):
    db.call("add_credits", near, 10, "secret"), db.call("hold_credits", near, 1, description="x")
    db.call("transfer_credits", near, far, 1, "secret"), db.call("add_credits", far, 1, "kept")
    assert db.call("redact_credits", near) == 4
    notes = "select description from weir.credit_entries where description is not null"
    assert db.column(notes) == ["kept"]
    for rewrite in ("update {} set description = null", "delete from {}", "truncate {}"):
        with raises("WR106", "append_only"):
            db.run(rewrite.format("weir_private.credit_entries"))


def test_python_reads_its_own_writes_within_a_transaction(db, weir_dsn, login, near):
    db.call("set_allowance", near, 100), db.call("set_budget", near, [], 50)
    ticket = db.call("admit", {"credits": {"owner": near, "amount": 0}}).ticket

    def work(tx):
        credits = tx.credits(near)
        entry_id = credits.deduct(7, idempotency_key="k").entry_id
        assert credits.allowance().used == credits.budgets()[0].used == 7
        assert credits.grants()[0].remaining == credits.statement()[-1].balance == 93
        assert (credits.find("k").entry_id, credits.draws(entry_id)[0].amount) == (entry_id, -7)
        assert [t.ticket_id for t in credits.tickets()] == [ticket[:32]]
        assert (credits.unpaid_usage(), tx.subscription(near)) == ([], None)

    with Weir(make_conninfo(weir_dsn, user=login("use").info.user)) as weir:
        weir.run(work)
