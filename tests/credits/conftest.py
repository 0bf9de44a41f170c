from datetime import UTC, datetime

import pytest


@pytest.fixture(autouse=True)
def the_ledger_adds_up_afterwards(db, monkeypatch):
    monkeypatch.delenv("CREDITS_ALLOW_OVERDRAFT", raising=False)
    yield
    assert db.call_rows("verify_credits") == []


@pytest.fixture
def on(weir_clock):
    """Moves the clock, from the first instant of 2021, to a time of that year: `on("02-01")`."""

    def move(time):
        return weir_clock.set(datetime.fromisoformat(f"2021-{time}").replace(tzinfo=UTC))

    move("01-01")
    return move
