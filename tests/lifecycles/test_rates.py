import asyncio
from contextlib import suppress
from datetime import timedelta

import psycopg
import pytest

from pgweir import AsyncWeir, TransitionDenied, Weir
from pgweir.db.links import PsycopgLink
from pgweir.db.owned import Owned
from pgweir.lifecycles.receipts import without_hits
from tests.listings import Listings, codes, limit
from tests.support import every_isolation, fail_first, race, raises


@pytest.fixture(autouse=True)
def _no_hints():
    without_hits.clear()


def hits(db):
    return db.column("select hits from weir.rate_limits order by hits")


@pytest.fixture
def limited(listings, weir_clock):
    listings.define(bump={"rate_limits": [limit(2)], "run_by": "any"})
    listings.add(1, 2, status="active")
    return listings


def test_an_actor_has_one_bucket_and_no_actor_counts_per_subject(limited, weir_clock):
    for key in (1, 2):
        limited.apply(key, "bump", actor="1")
        limited.apply(key, "bump", "bump")
    assert limited.attempt(1, "bump", actor="1") == limited.attempt(1, "bump") == ["rate_limited"]
    assert limited.attempt(1, "bump", actor="2") == limited.attempt(1, "bump", system=True) == []
    assert limited.call("check_transition", 1, "bump").retry_at == weir_clock.advance("1 hour")


def test_different_parts_never_make_the_same_key(db):
    keys = "select weir_private.rate_key('l', 't', 'actor_and_subject', %s, %s)"
    pairs = [("a:b", "c"), ("a", "b:c"), ("a%3Ab", "c"), (None, "a:b:c")]
    assert len({db.value(keys, *pair) for pair in pairs}) == 4


def test_hits_are_spent_only_if_all_else_passed_and_all_or_none(listings, db):
    listings.define(bump={"rate_limits": [limit(5), limit(1, "subject")]})
    listings.add(1, status="active")
    assert listings.attempt(1, "bump", expected_version=9) == ["stale_version"]
    assert hits(db) == []
    listings.apply(1, "bump")
    assert listings.attempt(1, "bump") == ["rate_limited"]
    assert listings.attempt(1, "bump", expected_version=9) == ["stale_version", "rate_limited"]
    assert hits(db) == [1, 1]
    with raises("22023", "key_too_long"):
        listings.apply(1, "bump", actor="x" * 250)


@every_isolation
def test_one_actor_races_on_many_subjects(limited, weir_dsn, isolation):
    def bump(db, key):
        return Listings(db).call("try_apply_transition", 10 + key, "bump", "ann").ok

    limited.add(*range(10, 22), status="active")
    assert sum(race(weir_dsn, 12, bump, isolation)) == 2


def test_in_one_step_a_failed_handler_keeps_its_hit(listings, db):
    handler = listings.function(
        "f", "void", "assert true; if l.price is null then raise 'no'; end if"
    )
    listings.define(bump={"rate_limits": [limit(2, "subject")], "handler": handler})
    listings.add(1, status="active")
    attempts = [
        listings.call("try_apply_transition", 1, "bump", changes={"price": p}) for p in (None, 5, 5)
    ]
    assert list(map(codes, attempts)) == [["handler_failed"], [], ["rate_limited"]]


@every_isolation
def test_the_sql_recipe_keeps_the_hit_through_a_rollback(limited, db, connect, isolation):
    caller = Listings(connect(isolation))
    with caller.db.transaction(force_rollback=True):
        first = caller.call("try_apply_transition", 1, "bump", "ann", require_receipt=True)
        assert (codes(first), hits(db)) == (["receipt_required"], [])
        with raises("55P03"):
            db.run("select from listings where id = 1 for update nowait")
        receipt = limited.call("spend_transition_hits", 1, "bump", "ann", first.version).receipt
        assert caller.apply(1, "bump", actor="ann", receipt=receipt).ok
    assert hits(db) == [1]


def test_a_receipt_serves_one_subject_actor_and_version_for_a_minute(limited, weir_clock):
    def refused(key, actor, receipt):
        with raises("22023", "invalid_receipt"):
            limited.apply(key, "bump", actor=actor, receipt=receipt)

    receipt = limited.call("spend_transition_hits", 1, "bump", "ann", 0).receipt
    refused(2, "ann", receipt)
    refused(1, "bob", receipt)
    refused(1, "ann", "9" + receipt[1:])
    refused(1, "ann", "")
    limited.apply(1, "bump", actor="ann", receipt=receipt)
    refused(1, "ann", receipt)

    receipt = limited.call("spend_transition_hits", 1, "bump", "ann", 1).receipt
    with raises("WR004", "rate_limited"):
        limited.call("spend_transition_hits", 1, "bump", "ann", 1)
    weir_clock.advance("1 minute")
    refused(1, "ann", receipt)


def test_python_keeps_the_hit_through_the_callers_rollback(limited, weir, db):
    for _ in range(2):
        with db.transaction(force_rollback=True):
            limited.add(3, status="active")
            weir.using(db).lifecycle("listing").subject(3).apply("bump", actor="ann")
    with pytest.raises(TransitionDenied) as denied:
        weir.lifecycle("listing").subject(1).apply("bump", actor="ann")
    assert (denied.value.codes, bool(denied.value.retry_at)) == (["rate_limited"], True)


def test_python_keeps_the_hit_when_its_own_transaction_fails(limited, weir_dsn, db):
    async def main():
        async with AsyncWeir(weir_dsn, pool_size=1) as weir:
            with suppress(psycopg.errors.CheckViolation):
                await weir.lifecycle("listing").subject(1).apply("bump", changes={"price": -1})

    db.run("alter table listings add check (price > 0)")
    asyncio.run(main())
    assert (hits(db), limited.status(1).version) == ([1], 0)


@pytest.mark.parametrize("whole_transaction", [False, True])
def test_a_retry_after_a_conflict_does_not_spend_twice(limited, weir_dsn, db, whole_transaction):
    def bump(client):
        return client.lifecycle("listing").subject(1).apply("bump", actor="ann")

    limited.apply(2, "bump", actor="ann")  # so that the hit below is the last one allowed
    fail_first(db, "weir_private.history", 3, "raise sqlstate '40001'")
    with Weir(weir_dsn, pool_size=1) as weir:
        assert (weir.run(bump) if whole_transaction else bump(weir)).ok
    assert hits(db) == [2]


def test_autocommit_callers_race_on_one_subject(limited, weir, weir_dsn, db):
    def bump(connection, actor):
        return weir.using(connection).lifecycle("listing").subject(1).apply("bump", actor=actor)

    assert sorted(result.version for result in race(weir_dsn, 10, bump)) == list(range(1, 11))


@pytest.mark.parametrize("function", ["apply_transition", "apply_transitions"])
def test_a_transaction_that_has_the_rate_row_spends_further_hits_itself(
    limited, weir_dsn, db, function
):
    with Weir(weir_dsn, lock_timeout=timedelta(milliseconds=50)) as weir, db.transaction():
        db.call(function, "listing", ["1"] if function.endswith("s") else "1", "bump", actor="ann")
        assert weir.using(db).lifecycle("listing").subject(2).apply("bump", actor="ann")
    assert db.value("select sum(hits) from weir.rate_limits") == 2


@pytest.fixture
def effort(listings, db, monkeypatch):
    """Counts what one call of a function takes: statements sent, guard runs and transactions."""
    db.run("create sequence guard_runs; select nextval('guard_runs')")
    listings.function("counted", "boolean", "return nextval('public.guard_runs') > 0")
    listings.function("idle", "void", "null")
    sent, opened, fetch, transact = [], [], PsycopgLink.fetch, Owned.transact
    monkeypatch.setattr(PsycopgLink, "fetch", lambda *a: sent.append(a[1:3]) or fetch(*a))
    monkeypatch.setattr(Owned, "transact", lambda *a: opened.append(a) or transact(*a))

    def measure(work):
        sent.clear(), opened.clear()
        runs = db.value("select last_value from guard_runs")
        assert work().ok
        calls = [arguments for sql, arguments in sent if "_transition" in sql]
        assert not any("required" in arguments for arguments in calls)
        return len(calls), db.value("select last_value from guard_runs") - runs, len(opened)

    return measure


@pytest.mark.parametrize("hooks", [{}, {"handler": "idle"}])
def test_python_sends_three_calls_at_most_and_one_when_it_can(listings, weir, db, effort, hooks):
    rules = {"guards": ["counted"], "run_by": "any", **hooks}
    listings.define(bump=rules | {"rate_limits": [limit(9)]})
    listings.add(1, status="active")

    def bump(**options):
        return effort(lambda: weir.lifecycle("listing").subject(1).apply("bump", **options))

    assert bump(system=True) == (1, 1, 0)
    assert bump(idempotency_key="k") == (3, 2, 1)
    assert bump(idempotency_key="k") == (1, 0, 1)
    assert bump() == (3, 2, 1)
    listings.define(bump=rules)
    assert [bump(), bump()] == [(1, 1, 1), (1, 1, 0)]
    listings.define(bump=rules | {"rate_limits": [limit(9)]})
    assert [bump(), bump()] == [(3, 2, 1), (3, 2, 1)]
    assert hits(db) == [4]


def test_a_subject_that_moves_as_a_new_limit_is_found_is_still_moved(listings, weir, monkeypatch):
    listings.define(bump={"run_by": "any"})
    listings.add(1, status="active")
    listing, transact = weir.lifecycle("listing").subject(1), Owned.transact
    listing.apply("bump")
    listings.define(bump={"run_by": "any", "rate_limits": [limit(9)]})
    monkeypatch.setattr(
        Owned, "transact", lambda *a: listings.apply(1, "bump", system=True) and transact(*a)
    )
    assert listing.apply("bump").version == 3
