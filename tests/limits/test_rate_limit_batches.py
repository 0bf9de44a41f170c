"""weir.spend_rate_limit_batch, held against the same hits made one by one."""

import random

import pytest
from psycopg.types.json import Jsonb

from tests.support import every_isolation, race, raises

WINDOWS = "select key, per, hits, ends, sweep_at from weir_private.rate_buckets order by key, per"
ALONE = "select to_json(r) from weir.try_spend_rate_limit(%s, %s, %s, %s) r"


def spend(db, hits, skip_locked=False):
    return db.column("select * from weir.spend_rate_limit_batch(%s, %s)", Jsonb(hits), skip_locked)


def hit(key, max_hits=5, per="1 hour", cost=None):
    return {"key": key, "max_hits": max_hits, "per": per, "cost": cost}


@pytest.mark.parametrize("skip_locked", [False, True])
def test_answers_and_rows_are_those_of_single_hits(db, weir_clock, skip_locked):
    rng = random.Random(1)
    choices = ["abcd", [0, 6, 6, 20], ["1 minute", "60 seconds", "1 hour"], [None, None, 2, 7]]
    for _ in range(25):
        weir_clock.advance(f"{rng.choice([1, 5, 40, 900])} seconds")
        hits = [hit(*map(rng.choice, choices)) for _ in range(rng.randrange(30))]
        with db.transaction(force_rollback=True):
            expected = [db.value(ALONE, *one.values()) for one in hits], db.rows(WINDOWS)
        assert (spend(db, hits, skip_locked), db.rows(WINDOWS)) == expected


def test_locked_windows_are_skipped_whether_old_or_new(db, connect):
    spend(db, [hit("old"), hit("free")])
    db.run("set statement_timeout = '20s'")
    with (rival := connect()).transaction():
        spend(rival, [hit("old"), hit("new")])
        answers = spend(db, [hit(key) for key in ["old", "free", "new", "fresh", "old"]], True)
    assert [answer and answer["remaining"] for answer in answers] == [None, 3, None, 4, None]
    spent = dict(db.rows("select key, hits from weir.rate_limits"))
    assert spent == {"old": 2, "free": 2, "new": 1, "fresh": 1}


def test_a_bad_hit_is_named_and_nothing_is_spent(db):
    for bad, code in [
        ("k", "invalid_batch"),
        (hit(""), "key_empty"),
        (hit(None), "missing_argument"),
        (hit("k", cost=0), "invalid_cost"),
        (hit("k", per="5"), "invalid_duration"),
        (hit("k") | {"cots": 2}, "unknown_key"),
    ]:
        with raises("22023", code) as error:
            spend(db, [hit("k"), bad])
        assert error.detail["position"] == 2
    with raises("22023", "invalid_batch"):
        spend(db, {})
    assert db.rows(WINDOWS) == []


@every_isolation
@pytest.mark.parametrize("skip_locked", [False, True])
def test_racing_batches_never_pass_the_limit(db, weir_dsn, isolation, skip_locked):
    def work(racer, index):
        hits = [hit(key, 20) for key in ("abc" if index % 2 else "cba") * 4]
        answers = spend(racer, hits, skip_locked)
        return [answer["key"] for answer in answers if answer and answer["ok"]]

    passed = [key for keys in race(weir_dsn, 8, work, isolation) for key in keys]
    spent = dict(db.rows("select key, hits from weir.rate_limits"))
    assert spent == {key: passed.count(key) for key in "abc"}
    assert all(count <= 20 if skip_locked else count == 20 for count in spent.values())
