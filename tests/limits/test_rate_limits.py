import asyncio
from datetime import timedelta
from itertools import count

import pytest
from hypothesis import given, settings, strategies as st
from psycopg.types.json import Jsonb

from pgweir import AsyncWeir, RateLimitExceeded
from tests.support import MICROSECOND, collide, every_isolation, fail_first, race, raises

MINUTE = timedelta(minutes=1)


def spend(db, max_hits=3, cost=1, key="k", per=MINUTE):
    return db.call("try_spend_rate_limit", key, max_hits, per, cost)


def limit(key, max_hits, cost=None):
    return {"key": key, "max_hits": max_hits, "per": "1 minute", "cost": cost}


@pytest.mark.parametrize(("offset", "ok"), [(-1, False), (0, True), (1, True)])
def test_capacity_returns_at_the_retry_time(db, weir_clock, offset, ok):
    later = weir_clock.now() + MINUTE
    assert [spend(db, 2)[:4] for _ in range(3)] == [
        (True, 1, None, later),
        (True, 0, None, later),
        (False, 0, later, later),
    ]
    weir_clock.set(later + offset * MICROSECOND)
    assert db.call("check_rate_limit", "k", 2, MINUTE).ok == spend(db, 2).ok == ok


def test_no_span_has_too_many_and_capacity_is_at_most_a_twentieth_late(db, weir_clock):
    keys = count()

    @settings(max_examples=40, derandomize=True, deadline=None, database=None)
    @given(
        st.integers(1, 40),
        st.lists(st.tuples(st.integers(0, 9000), st.integers(1, 3)), min_size=30, max_size=60),
    )
    def check(max_hits, steps):
        key, hits = str(next(keys)), []

        def within(span, now):
            return sum(cost for at, cost in hits if now - at < span)

        for pause_ms, cost in steps:
            now = weir_clock.advance(timedelta(milliseconds=pause_ms))
            result = spend(db, max_hits, cost, key)
            if result.ok:
                hits.append((now, cost))
                assert within(MINUTE, now) <= max_hits
            else:
                assert within(MINUTE * 1.05, now) + cost > max_hits
                assert cost > max_hits or within(MINUTE, result.retry_at) + cost <= max_hits

    check()


def test_a_windows_size_does_not_follow_its_hits(db, weir_clock):
    for _ in range(300):
        weir_clock.advance("0.5 seconds")
        spend(db, 10**9, 1000)
    assert db.value("select cardinality(hits) from weir_private.rate_buckets") <= 21


def test_a_window_is_a_key_and_a_per_and_takes_a_new_maximum(db):
    assert spend(db, 5, 3).ok
    assert not spend(db, 3).ok
    assert spend(db, 3, per="1 hour").ok
    assert spend(db, 4, per="60 seconds").remaining == 0
    assert spend(db, 4, 5)[:4:2] == spend(db, 0)[:4:2] == (False, None)
    with raises("WR004", "rate_limited"):
        db.call("spend_rate_limit", "k", 4, MINUTE)
    assert db.call("reset_rate_limit", "k", MINUTE)
    assert db.column("select hits from weir.rate_limits") == [1]


def test_several_limits_are_spent_all_or_none(db):
    both = Jsonb([limit("a", 5), limit("b", 3), limit("b", 3)])
    assert db.call("spend_rate_limits", both).remaining == 1
    assert db.call("try_spend_rate_limits", both).retry_at
    assert db.rows("select key, hits from weir.rate_limits order by key") == [("a", 1), ("b", 2)]
    with raises("22023", "unknown_key") as error:
        db.call("try_spend_rate_limits", Jsonb([limit("a", 5), {"max": 1}]))
    assert error.detail["position"] == 2


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ({"key": "x" * 251}, "key_too_long"),
        ({"max_hits": None}, "missing_argument"),
        ({"cost": 0}, "invalid_cost"),
        ({"per": "0"}, "invalid_duration"),
    ],
)
def test_bad_arguments(db, arguments, code):
    with raises("22023", code):
        spend(db, **arguments)


@every_isolation
def test_contention_is_never_a_refusal_and_never_a_way_in(weir_dsn, isolation):
    def spend_one_or_two(db, index):
        pair = [limit("k", 10), limit("other", 99)][:: 1 if index % 4 == 1 else -1]
        return db.call("try_spend_rate_limits", Jsonb(pair)) if index % 2 else spend(db, 10)

    assert sum(result.ok for result in race(weir_dsn, 30, spend_one_or_two, isolation)) == 10


@every_isolation
@pytest.mark.parametrize("earlier_hits", [0, 1])
def test_two_callers_for_the_last_hit(db, weir_dsn, isolation, earlier_hits):
    def last(racer):
        return spend(racer, earlier_hits + 1).ok

    spend(db, earlier_hits, key="k" if earlier_hits else "other")
    assert collide(weir_dsn, last, last, isolation) == (True, False)


@pytest.mark.one_server("adds a trigger to the ledger")
def test_python_never_gives_a_hit_back_nor_spends_it_twice(weir, db):
    def work(tx):
        tx.rate_limit("k", 4, MINUTE).spend(), tx.rate_limit("k", 4, MINUTE).spend()
        tx.credits("u").add(1)

    with db.transaction(force_rollback=True):
        weir.using(db).rate_limit("k", 4, MINUTE, durable=False).spend()
    fail_first(db, "weir_private.credit_entries", 2, "raise sqlstate '40001'")
    weir.run(work)
    assert weir.rate_limit("k", 4, "1 minute").check().remaining == 1


def test_python_raises_with_the_time_to_retry(weir_dsn, weir_clock):
    async def main():
        async with AsyncWeir(weir_dsn) as weir:
            limits = weir.rate_limit("a", 2, MINUTE), (weir.rate_limit("b", 9, "1 hour"), 5)
            await weir.spend_rate_limits(*limits)
            await weir.spend_rate_limits(*limits)

    with pytest.raises(RateLimitExceeded) as refused:
        asyncio.run(main())
    assert refused.value.retry_at == weir_clock.advance("1 hour")


@pytest.mark.one_server("adds a trigger to the windows")
@pytest.mark.parametrize(("durable", "seen"), [(True, "on"), (False, "off")])
def test_only_a_call_that_asks_gives_up_durability(weir, db, durable, seen):
    body = "insert into public.seen values (current_setting('synchronous_commit'))"
    db.run("create table seen (setting text)")
    fail_first(db, "weir_private.rate_buckets", 9, body)
    weir.rate_limit("a", 1, MINUTE, durable=durable).spend()
    weir.rate_limit("b", 1, MINUTE).spend()
    assert db.column("select setting from seen") == [seen, "on"]


def test_a_refusal_has_the_key_and_figures_of_the_limit_that_refuses_longest(weir, db, weir_clock):
    limits = [
        {"key": "roomy", "max_hits": 1, "per": "1 day"},
        {"key": "brief", "max_hits": 6, "per": "1 minute", "cost": 5},
        {"key": "long", "max_hits": 9, "per": "1 hour", "cost": 5},
    ]
    assert db.call("spend_rate_limits", Jsonb(limits[1:])).key == "brief"
    later = weir_clock.now() + 60 * MINUTE
    refusal = db.call("try_spend_rate_limits", Jsonb(limits))
    assert refusal == (False, 4, later, later, "long", 9, 60 * MINUTE)

    with raises("WR004", "rate_limited") as in_sql:
        db.call("spend_rate_limits", Jsonb(limits))
    with pytest.raises(RateLimitExceeded) as in_python:
        weir.spend_rate_limits(
            *[
                (weir.rate_limit(i["key"], i["max_hits"], i["per"]), i.get("cost", 1))
                for i in limits
            ]
        )
    figures = {"code": "rate_limited", "key": "long", "max_hits": 9, "remaining": 4}.items()
    assert figures <= in_sql.detail.items()
    assert figures <= in_python.value.details.items()
    assert "long" in in_sql.message
    assert "long" in str(in_python.value)
    assert in_python.value.key == "long"

    never = db.call("try_spend_rate_limits", Jsonb([*limits, limits[0]]))
    assert (never.key, never.retry_at) == ("roomy", None)


def test_a_result_is_as_true_as_its_ok(weir):
    limit, breaker = weir.rate_limit("k", 1, MINUTE), weir.breaker("k", 1, MINUTE)
    assert all([limit.check(), breaker.check(), limit.spend(), weir.lease("k", MINUTE).acquire()])
    breaker.record_failure()
    assert not any([limit.check(), breaker.check()])
