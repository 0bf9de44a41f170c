import pytest


@pytest.fixture(autouse=True)
def the_ledger_adds_up_afterwards(db, monkeypatch):
    monkeypatch.delenv("CREDITS_ALLOW_OVERDRAFT", raising=False)
    yield
    assert db.call_rows("verify_credits") == []
