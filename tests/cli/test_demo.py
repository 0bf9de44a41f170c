"""The demo's month. tests/install/test_packaging.py runs the whole demo."""

from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

from pgweir import Refused
from pgweir.db.dsn import connect
from pgweir.demo import plans


def test_the_month_fails_its_check_unless_closing_keeps_late_usage_out(weir, weir_dsn, monkeypatch):
    monkeypatch.setattr(type(weir), "close_books", lambda *_: None)
    with connect(weir_dsn) as db:
        one_by_one = SimpleNamespace(burst=lambda attempt: send(attempt, db))
        months = plans.close_a_month(one_by_one, weir, weir_dsn)

    assert [burst.served for burst in months.bursts] == [8, 7, 8]
    assert (months.closed.usage, months.afterwards.usage, months.february.usage) == (150, 165, 80)
    assert not months.is_as_planned
    february = replace(months.february, usage=95)
    assert replace(months, afterwards=months.closed, february=february).is_as_planned


def send(attempt, db):
    for key in range(9):
        with suppress(Refused):
            attempt(db, key)
