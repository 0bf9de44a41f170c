import pytest
from psycopg.types.json import Jsonb

from tests.support import raises


def batch(db, changes, function="modify_credits_batch", **options):
    items = [dict(zip(("owner", "amount", "idempotency_key"), c, strict=False)) for c in changes]
    return db.call_rows(function, Jsonb(items), **options)


def test_changes_apply_as_if_in_the_order_given(db):
    rows = batch(db, [("b", -5), ("b", 10), ("a", 1), ("b", -11), ("b", -10)])
    assert [(row.position, row.ok, row.balance) for row in rows] == [
        (1, False, 0), (2, True, 10), (3, True, 1), (4, False, 10), (5, True, 0),
    ]  # fmt: skip
    assert batch(db, []) == []


def test_an_atomic_batch_is_all_or_nothing(db):
    changes = [("a", 10), ("b", -1)]
    with raises("WR001", "insufficient_credits") as error:
        batch(db, changes, atomic=True)
    assert error.detail["position"] == 2
    rows = batch(db, changes, "try_modify_credits_batch", atomic=True)
    assert [(row.ok, row.refused) for row in rows] == [(False, False), (False, True)]
    assert db.call("credit_balance", "a") == 0


def test_keys_are_shared_with_single_calls_and_within_the_batch(db):
    db.call("modify_credits", "a", 1, idempotency_key="old")
    rows = batch(db, [("a", 1, "old"), ("a", -5, "k"), ("a", 9), ("a", -5, "k"), ("a", -5, "k")])
    assert [row.replayed for row in rows] == [True, False, False, False, True]
    assert db.call("modify_credits", "a", -5, idempotency_key="k").entry_id == rows[3].entry_id
    with raises("WR101", "idempotency_conflict") as error:
        batch(db, [("a", 1, "new"), ("a", 2, "new")])
    assert error.detail["position"] == 2


@pytest.mark.parametrize(
    ("bad", "code"),
    [
        ({"owner": "a", "amount": 0.93}, "invalid_value"),
        ({"owner": "a", "amount": True}, "invalid_value"),
        ({"owner": "a", "amount": 0}, "invalid_amount"),
        ({"owner": "a", "amount": 2**63 - 1}, "balance_overflow"),
        ({"amount": 1}, "missing_argument"),
        ({"owner": "a", "amount": 1, "buket": "b"}, "unknown_key"),
        (7, "invalid_batch"),
    ],
)
def test_a_bad_change_is_named_by_its_position(db, bad, code):
    good = {"owner": "a", "amount": 1}
    with raises("22023", code) as error:
        db.call_rows("modify_credits_batch", Jsonb([good, good, bad, good]))
    assert error.detail["position"] == 3
    assert error.message.startswith("change 3: ")


def test_the_largest_batch_is_taken_and_one_more_is_not(db):
    assert batch(db, [("a", 1)] * 10_000)[-1].balance == 10_000
    with raises("22023", "batch_too_large"):
        batch(db, [("a", 1)] * 10_001)
