import random
from datetime import UTC, datetime, timedelta

import pytest

from tests.support import MICROSECOND, raises

EDGES = """select weir_private.period_edge(%s, %s, %s, %s, ahead)
           from generate_series(0, 1) ahead"""
BERLIN = "Europe/Berlin"


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


@pytest.mark.parametrize(
    ("anchor", "every", "zone", "start", "end"),
    [
        ("2021-01-31", "1 month", "UTC", "2021-01-31", "2021-02-28"),
        ("2021-01-31", "1 month", "UTC", "2021-02-28", "2021-03-31"),
        ("2021-01-31", "1 month", "UTC", "2020-02-29", "2020-03-31"),
        ("2020-02-29", "1 year", "UTC", "2023-02-28", "2024-02-29"),
        ("1970-01-01", "1 minute", "UTC", "2021-05-05 05:05", "2021-05-05 05:06"),
        ("2020-12-31 23:00", "1 day", BERLIN, "2021-03-27 23:00", "2021-03-28 22:00"),
        ("2020-12-31 23:00", "1 day", BERLIN, "2021-10-30 22:00", "2021-10-31 23:00"),
        ("2020-12-31 23:00", "24 hours", BERLIN, "2021-03-27 23:00", "2021-03-28 23:00"),
        ("2021-10-31 00:30", "1 day", BERLIN, "2021-10-31 00:30", "2021-11-01 01:30"),
        ("2021-01-01 01:30", "1 day", BERLIN, "2021-03-28 01:30", "2021-03-29 00:30"),
    ],
)
def test_a_period_includes_its_start_and_not_its_end(db, anchor, every, zone, start, end):
    db.run("set timezone = 'America/Los_Angeles'")
    for at in utc(start), utc(end) - MICROSECOND:
        assert db.column(EDGES, utc(anchor), every, zone, at) == [utc(start), utc(end)]


def test_periods_leave_no_gap_and_never_overlap(db):
    chance = random.Random(0)
    for _ in range(300):
        anchor, at = (utc("2011-12-30") + timedelta(hours=chance.randint(-9, 9) ** 5) for _ in "ab")
        every = chance.choice(["90 min", "1 day", "1 day 1 hour", "1 week", "1 mon 1 day", "1 y"])
        zone = chance.choice([BERLIN, "Pacific/Apia", "Australia/Lord_Howe", "America/Sao_Paulo"])
        start, end = db.column(EDGES, anchor, every, zone, at)
        assert start <= at < end
        assert db.column(EDGES, anchor, every, zone, end)[0] == end


def test_every_zone_of_a_place_is_known(db):
    places = "select name from pg_timezone_names where name ~ '^[A-Z].*/' and name !~ '^SystemV'"
    assert db.value(f"select bool_and(weir_private.valid_zone(name) = name) from ({places}) p")


@pytest.mark.parametrize(
    ("code", "bad"),
    [("unknown_time_zone", {"time_zone": zone}) for zone in ["Mars/Olympus", "UTC+2", "CET", ""]]
    + [
        ("invalid_duration", {"every": every})
        for every in ["0", "59 s", "-1 day", "1 month -29 days", "1 day -1 hour", "2000 years"]
    ]
    + [(None, {"anchor": "infinity"})],
)
def test_a_bad_calendar_is_refused_and_changes_nothing(db, code, bad):
    for function, *arguments in [("set_allowance", "u", 5), ("set_budget", "u", [], 5)]:
        with raises("22023", code):
            db.call(function, *arguments, **bad)
    assert db.rows("select from weir_private.credit_owners") == []
