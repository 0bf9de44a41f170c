"""A redaction leaves no copy of the text anywhere, and changes nothing else."""

import pytest
from psycopg.types.json import Jsonb

from tests.support import collide, raises

NOTES = {"description": "SECRET", "metadata": {"email": "SECRET"}}


def tables_with(db, word):
    tables = db.column("""select oid::regclass::text from pg_class
                          where relnamespace = 'weir_private'::regnamespace and relkind = 'r'""")
    query = "select exists (select from {} t where strpos(t::text, %s) > 0)"
    return {name.split(".")[1] for name in tables if db.value(query.format(name), word)}


def test_an_owners_notes_go_and_the_figures_stay(db):
    db.call("add_credits", "u", 100, idempotency_key="add", **NOTES)
    db.call("add_credits", "v", 100, description="KEPT")
    spent = db.call("deduct_credits", "u", 5, idempotency_key="spend", **NOTES)
    db.call("refund_credits", "u", spent.entry_id, 1, **NOTES)
    db.call("transfer_credits", "u", "v", 5, idempotency_key="out", **NOTES)
    db.call("transfer_credits", "v", "u", 7, idempotency_key="in", **NOTES)
    db.call("add_credits", "u", 1, bucket="other", **NOTES)
    db.call("capture_hold", "u", db.call("hold_credits", "u", 5, **NOTES).hold_id)
    hold = db.call("hold_credits", "u", 5, idempotency_key="hold", **NOTES)
    figures = """select to_jsonb(e) - '{description,metadata}'::text[]
                 from weir.credit_entries e order by owner, entry_id"""
    before = db.column(figures)

    assert [db.call("redact_credits", "u") for _ in range(2)] == [11, 0]
    assert db.column(figures) == before
    replay = db.call("deduct_credits", "u", 5, idempotency_key="spend", **NOTES)
    assert replay == spent._replace(replayed=True)
    db.call("capture_hold", "u", hold.hold_id)
    assert (tables_with(db, "SECRET"), tables_with(db, "KEPT")) == (set(), {"credit_entries"})
    assert db.call_rows("verify_credits") == []
    log = db.rows("select owner, rows_changed, redacted_by from weir.redactions order by 2")
    assert log == [("u", 0, db.info.user), ("u", 11, db.info.user)]


@pytest.fixture
def busy(listings, db):
    """Ann writes SECRET all over listing 1, and Bob writes KEPT on listing 2."""
    listings.define(
        publish={"snapshots": ["title"], "enqueues": ["mail"]},
        active={"ttl": "9 days", "expires_via": "expire"},
    )
    for key, actor, word in [(1, "ann", "SECRET"), (2, "bob", "KEPT")]:
        said = {"actor": actor, "reason": word}
        listings.add(key, title=word)
        listings.apply(key, "publish", payload={"to": word}, idempotency_key="k", **said)
        listings.apply(key, "bump", payload={"to": word}, **said)
        listings.call("set_expiry", key, "2999-01-01Z", **said)
        listings.call("schedule_transition", key, "close", "2998-01-01Z", **said)
        listings.call("freeze_subject", key, **said)
        job = db.call("claim_jobs", "w")
        db.call("report_progress", job.job_id, job.claim, {"at": word})
        outcome = {"job_id": job.job_id, "claim": job.claim, "outcome": "failed", "error": word}
        db.call_rows("finish_jobs", Jsonb([outcome]))
        db.run("update weir_private.jobs set run_at = '2999-01-01Z'")
    return listings


BOTH_WAYS = pytest.mark.parametrize(
    "call", [("redact_subject", "listing", "1"), ("redact_actor", "ann")], ids=lambda c: c[0]
)


@BOTH_WAYS
def test_a_subjects_or_actors_text_goes_and_its_standing_stays(busy, db, call):
    copies = {"history", "column_images", "records", "schedules", "jobs"}
    assert tables_with(db, "SECRET") == copies
    before = busy.status(1)
    assert [db.call(*call) for _ in range(2)] == [8, 0]
    assert (tables_with(db, "SECRET"), tables_with(db, "KEPT")) == (set(), copies)
    assert busy.status(1) == before._replace(frozen_reason=None)
    moved = "select payload from weir.lifecycle_history where kind = 'expiry_moved'"
    assert all(db.column(moved))


@BOTH_WAYS
def test_a_jobs_result_goes_too(busy, db, call):
    db.call("retry_job", 1)
    job = db.call("claim_jobs", "w")
    outcome = {"job_id": 1, "claim": job.claim, "outcome": "completed", "result": "SECRET"}
    db.call_rows("finish_jobs", Jsonb([outcome]))
    db.call(*call)
    assert tables_with(db, "SECRET") == set()


@BOTH_WAYS
def test_only_a_move_that_lost_its_snapshots_cannot_be_undone(busy, db, call):
    db.call(*call)
    busy.call("unfreeze_subject", 1)
    assert [busy.undo(1, actor="ann") for _ in range(2)] == [[], ["irreversible"]]


@pytest.mark.parametrize(
    "removal",
    [
        "delete from listings",
        "select weir.detach_lifecycle('listing')",
        "select weir.drop_lifecycle('listing'); drop table listings",
    ],
)
@BOTH_WAYS
def test_what_outlasts_its_row_or_lifecycle_is_redacted_too(busy, db, removal, call):
    db.run(removal)
    db.call(*call)
    assert tables_with(db, "SECRET") == set()


def test_a_redaction_waits_for_a_write_and_covers_it(db, weir_dsn):
    db.call("add_credits", "u", 1)
    collide(
        weir_dsn,
        lambda writer: writer.call("add_credits", "u", 1, **NOTES),
        lambda redactor: redactor.call("redact_credits", "u"),
    )
    assert tables_with(db, "SECRET") == set()


@pytest.mark.parametrize(
    "statement",
    [
        "update weir_private.credit_entries set description = null",
        "update weir_private.history set reason = null",
        "update weir_private.redactions set owner = 'v'",
        "delete from weir_private.redactions",
    ],
)
def test_the_tables_are_closed_again_within_the_transaction(db, statement):
    with raises("WR106", "append_only"), db.transaction():
        db.call("redact_credits", "u")
        db.run(statement)


def test_bad_input_is_named(db, connect):
    with raises("22023", "unknown_lifecycle"):
        db.call("redact_subject", "nothing", "1")
    with raises("22023", "missing_argument"):
        db.call("redact_actor", None)
    with raises("22023", "needs_read_committed"):
        connect("repeatable read").call("redact_credits", "u")
