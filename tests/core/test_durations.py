"""Text is read as the duration that its writer meant, or refused."""

from datetime import timedelta

import pytest
from psycopg.types.json import Jsonb

from pgweir import InvalidArgument
from tests.support import raises

HOUR, DAY = timedelta(hours=1), timedelta(days=1)
CLEAR = {
    "90 days": 90 * DAY,
    "1.5 hours": 1.5 * HOUR,
    ".5 Hours": HOUR / 2,
    " 1 day, 5 hours ": 29 * HOUR,
    "1 day,5 hours": 29 * HOUR,
    "2 days 100 minutes": 2 * DAY + timedelta(minutes=100),
    "1h30m": 1.5 * HOUR,
    "1:30": 1.5 * HOUR,
    "3 days, 4:00:00": 76 * HOUR,
    "3 4:00:00": 76 * HOUR,
    "-1 days +02:00:00": -22 * HOUR,
    "-1 day 2 hours": -22 * HOUR,
    "1 day ago": -DAY,
    "P1DT5H": 29 * HOUR,
    "PT1.5H": 1.5 * HOUR,
    "P2W": 14 * DAY,
    "P0000-00-03T04:00:00": 76 * HOUR,
    "0": timedelta(0),
}
ADVICE = {
    "1,5 hours": '"1.5 hours"',
    "PT1,5H": '"PT1.5H"',
    "1 500 hours": '"1500 hours"',
    "1\N{NO-BREAK SPACE}500 hours": '"1500 hours"',
    "10 000 seconds": '"10000 seconds"',
    "1_000 seconds": '"1000 seconds"',
    "1,000,000 seconds": '"1000000 seconds"',
    "1,500 hours": '"1500 hours" or "1.500 hours"',
    "1.500,5 seconds": '"1500.5 seconds"',
    "1:00:00,5 days": "a point",
    "1 fortnight": "use seconds",
    "1 day 2 days": "each once",
    "99999999999 days": "out of range",
} | dict.fromkeys(
    [
        "90",
        "1-2",
        "1-2 hours",
        "1 day 5",
        "1 5 hours",
        "1:30 minutes",
        "1/2 day",
        "-3 4:05:06",
        "P1",
        "PT5",
        "P",
        "day",
        "",
        "soon",
        "infinity",
    ],
    "a unit",
)


@pytest.mark.parametrize("style", ["postgres", "sql_standard"])
def test_clear_text_is_read_alike_under_any_style(db, style):
    db.run(f"set intervalstyle = {style}")
    seconds = "select extract(epoch from weir.parse_duration(%s))"
    assert {text: timedelta(seconds=float(db.value(seconds, text))) for text in CLEAR} == CLEAR
    assert db.value(seconds, None) is None


def test_unclear_text_is_refused_with_a_spelling_that_works(db):
    for text, advice in ADVICE.items():
        with raises("22023", "invalid_duration") as error:
            db.call("parse_duration", text)
        assert advice in error.message, text


@pytest.mark.parametrize("style", ["postgres", "postgres_verbose", "sql_standard", "iso_8601"])
def test_what_postgresql_prints_is_read_back(db, style):
    db.run(f"set intervalstyle = {style}")
    spans = ["0", "1.25 s", "100 h", "3 d", "3 d 4:05:06.7", "1 y 2 mon 3 d 4:05", "1 d -1 h"]
    assert not db.column(
        "select i::text from unnest(%s::interval[]) i where weir.parse_duration(i::text) <> i",
        spans,
    )


def test_python_sends_text_through_the_rule_and_any_timedelta_past_it(weir, weir_clock):
    for unclear in (
        lambda: weir.lease("k", "1,5 hours").acquire(),
        lambda: weir.spend_rate_limits(weir.rate_limit("k", 1, "1,5 hours")),
        lambda: weir.credits("u").hold(1, "1,5 hours"),
        lambda: weir.enqueue("a", backoff="1,5 hours"),
        lambda: weir.enqueue_many([{"job": "a", "backoff": "1,5 hours"}]),
    ):
        with pytest.raises(InvalidArgument, match=r'"1\.5 hours"'):
            unclear()
    span = timedelta(days=2, seconds=100, microseconds=5)
    assert weir.lease("k", span).acquire().expires_at == weir_clock.now() + span
    spent = weir.spend_rate_limits(weir.rate_limit("k", 1, span))
    assert spent.reset_at == weir_clock.now() + span


def test_a_workers_documents_go_through_the_rule(db):
    db.call("enqueue_job", "a")
    with raises("22023", "invalid_duration"):
        db.call("claim_jobs", "w", defaults={"a": {"backoff": "1,5 hours"}})
    job = db.call("claim_jobs", "w")
    outcome = {"job_id": job.job_id, "claim": job.claim, "outcome": "deferred", "limit_key": "k"}
    waits_for = {"rate": "k", "max_hits": 1, "per": "1 500 hours"}
    with raises("22023", "invalid_duration"):
        db.call("finish_jobs", Jsonb([outcome | {"waits_for": waits_for}]))


def test_a_whole_number_may_be_written_with_a_zero_fraction(db):
    limit = {"key": "k", "max_hits": 5.0, "per": "1 day", "cost": 2.0}
    assert db.call("spend_rate_limits", Jsonb([limit])).remaining == 3
    with raises("22023", "invalid_value") as error:
        db.call("spend_rate_limits", Jsonb([limit | {"cost": 1.5}]))
    assert error.detail["argument"] == "cost"

    assert db.call("modify_credits_batch", Jsonb([{"owner": "u", "amount": 2.0}])).balance == 2

    db.call("enqueue_jobs", Jsonb([{"job": "a", "priority": 2.0, "max_attempts": 4.0}]))
    assert db.row("select priority, max_attempts from weir.jobs") == (2, 4)
    assert db.call("label_jobs", Jsonb([{"job_id": 1.0, "limit_key": "k"}])) == 1
    db.call("claim_jobs", "w")
    claim = {"job_id": 1.0, "claim": 1.0}
    assert db.call("renew_jobs", Jsonb([claim])) == 1
    assert db.call("finish_jobs", Jsonb([claim | {"outcome": "completed"}])) == 1
