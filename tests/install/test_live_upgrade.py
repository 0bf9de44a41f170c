"""Upgrading while calls are waiting, and the released packages on the new schema."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from pgweir import WeirError, is_conflict
from pgweir.schema import install_sql, migrate
from tests.install.load import SET_UP
from tests.install.releases import COMMITS, every_format
from tests.listings import TABLE, Listings
from tests.support import ROOT, Db, wait_until
from tests.test_docs import PRELUDE, steps_of

TICKET = """weir.admit('{"credits": {"owner": "traffic", "amount": 1},
    "rates": [{"key": "r", "max_hits": 999, "per": "1 day"}],
    "leases": [{"key": "l", "slots": 99}]}'"""
CALLS = {
    1: [
        "weir.deduct_credits('traffic', 1, idempotency_key => random()::text)",
        "weir.add_credits('traffic', 1, expires_at => '2999-01-01Z')",
        "weir.hold_credits('traffic', 1) h, weir.capture_hold('traffic', h.hold_id, 1) c",
        "weir.transfer_credits('traffic', 'other', 1)",
        """weir.modify_credits_batch('[{"owner": "traffic", "amount": -1}]')""",
        "weir.add_money('traffic', 1, 'USD', bucket => 'usd')",
        "weir.credit_balance('traffic')",
        "weir.credit_statement('traffic')",
        "weir.spend_rate_limit('k', 999, '1 day')",
        "weir.try_acquire_lease('k', '1 hour')",
        "weir.record_failure('k', '1 hour')",
        "weir.enqueue_job('a')",
        "weir.enqueue_job('a', dedupe_key => 'k')",
        """weir.enqueue_jobs('[{"job": "a"}]')""",
        "weir.claim_jobs('w')",
        "weir.try_apply_transition('traffic', '1', 'close')",
        "weir.try_rollback_transition('traffic', '2')",
        "weir.check_transition('traffic', '3', 'close')",
        "weir.list_transitions('traffic', '3')",
        "weir.subject_status('traffic', '3')",
        "weir.freeze_subject('traffic', '4')",
        "weir.sweep_step()",
    ],
    2: [
        # The frozen second migration changes row types under these two, so from format 1 they fail.
        "weir.check_deduction('traffic', 1)",
        "weir.check_rate_limit('k', 999, '1 day')",
        f"{TICKET})",
        f"{TICKET}, idempotency_key => random()::text) a, weir.settle_admission(a.ticket) s",
        "weir.settle_admission((select min(ticket) from tickets))",
        "weir.renew_admission((select max(ticket) from tickets))",
        """weir.run_calls('[{"call": "try_deduct_credits", "owner": "a", "amount": 1},
                            {"call": "add_credits", "owner": "b", "amount": 1}]')""",
        """weir.spend_rate_limit_batch('[{"key": "k", "max_hits": 999, "per": "1 day"}]')""",
        """weir.spend_rate_limits('[{"key": "k", "max_hits": 999, "per": "1 day"}]')""",
        "weir.apply_transitions('traffic', '{3,5}', 'close')",
        "weir.set_allowance('planned', 5)",
    ],
}
WRITES = [
    "insert into traffic (id) values (random() * 1e15)",
    "update traffic set author = -author where id = 5",
    "delete from traffic where id = (select max(id) from traffic where id > 9)",
]


@every_format
@pytest.mark.parametrize("earlier_calls", [0, 9])
def test_a_waiting_call_finishes_or_is_told_to_retry_and_a_waiting_write_finishes(
    old_dsn, old_db, old_format, earlier_calls
):
    old_db.run(SET_UP + "select weir.configure_money('usd', 'USD', 2)")
    if old_format > 1:
        old_db.run(f"create table tickets as select ticket from {TICKET})")
        old_db.run(f"insert into tickets select ticket from {TICKET})")
    calls = [
        f"select count(*) from {c}"
        for version in range(old_format)
        for c in CALLS.get(version + 1, [])
    ]
    with ExitStack() as stack:
        callers = {sql: stack.enter_context(Db.open(old_dsn)) for sql in calls + WRITES}
        for sql, caller in callers.items():
            for _ in range(earlier_calls):
                caller.run(sql)
        pool = stack.enter_context(ThreadPoolExecutor(len(callers)))
        with old_db.transaction():
            old_db.run(install_sql().replace("perform weir_private.retire_old_code();", ""))
            waiting = {sql: pool.submit(caller.run, sql) for sql, caller in callers.items()}
            parked = "select count(*) from pg_locks where not granted"
            wait_until(
                lambda: old_db.value(parked) == sum(not call.done() for call in waiting.values())
            )
            old_db.run("select weir_private.retire_old_code()")

        errors = {sql: error for sql, call in waiting.items() if (error := call.exception())}
        assert [(sql, e) for sql, e in errors.items() if sql in WRITES or not is_conflict(e)] == []
        assert calls[0] in errors
        assert old_db.rows("select from weir_private.retired_schemas")
        for sql, caller in callers.items():
            caller.run(sql)
        old_db.run(TABLE)
        assert Listings(old_db).define().changed

    old_db.run("call weir.sweep()")
    assert old_db.rows("select from weir_private.retired_schemas") == []


@every_format
def test_it_gives_way_to_an_open_transaction_and_tries_again(old_dsn, old_db):
    with ThreadPoolExecutor(1) as pool, Db.open(old_dsn) as other:
        with old_db.transaction():
            old_db.call("add_credits", "u", 1)
            upgrade = pool.submit(migrate, old_dsn)
            wait_until(lambda: other.rows("select from pg_locks where not granted"))
            assert other.call("add_credits", "v", 1).ok
        assert upgrade.result()


@every_format
def test_it_waits_a_bounded_time_and_names_what_is_in_use(old_dsn, old_db, old_format):
    with old_db.transaction():
        old_db.call("add_credits", "u", 1)
        with pytest.raises(WeirError, match="credit_owners in use") as caught:
            migrate(f"{old_dsn}&options=-clock_timeout%3D20")
    assert (caught.value.code, old_db.call("schema_version")) == ("lock_timeout", old_format)


PAGES = ["credits", "metered", "limits", "lifecycles", "jobs"]


@pytest.mark.parametrize(
    ("old_format", "name"),
    [(2, name) for name in [*PAGES, "admission", "plans", "reports", "queue", "web"]],
)
def test_the_released_package_runs_its_docs_on_the_new_schema(
    weir_cluster, weir_dsn, old_format, old_python, tmp_path, name
):
    page = tmp_path / "page.md"
    source = f"{COMMITS[old_format]}:docs/{name}.md"
    text = subprocess.check_output(["git", "show", source], cwd=ROOT, text=True)
    page.write_text(text)
    (tmp_path / "page.py").write_text("\n".join([PRELUDE, *steps_of(page)]))
    assert old_python(weir_dsn, "page.py", weir_cluster.binaries / "psql", cwd=tmp_path).wait() == 0
