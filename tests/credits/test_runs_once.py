"""`select (f()).*` names a function once for each column, and must still write once."""

import pytest

WRITES = {
    "add_credits": ("'u', 10", 10),
    "deduct_credits": ("'u', 10", -10),
    "modify_credits": ("'u', -10", -10),
    "set_credits": ("'u', 970", -10),
    "add_money": ("'u', 0.1, 'USD'", 10),
    "deduct_money": ("'u', 0.1, 'USD'", -10),
    "modify_money": ("'u', -0.1, 'USD'", -10),
    "set_money": ("'u', 9.7, 'USD'", -10),
    "modify_credits_batch": ("""'[{"owner": "u", "amount": -10}]'""", -10),
    "transfer_credits": ("'u', 'v', 10", -10),
    "refund_credits": ("'u', 2, 1", 1),
    "revoke_grant": ("'u', 1, 10", -10),
    "hold_credits": ("'u', 10", -10),
    "capture_hold": ("'u', 3, 10", 20),
    "release_hold": ("'u', 3", 30),
    "finish_hold": ("'u', 3, 'me', 10", 20),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_runs_once_however_it_is_selected(db, write):
    db.call("configure_money", "default", "USD", 2)
    db.call("add_credits", "u", 1000)
    db.call("deduct_credits", "u", 20)
    db.call("claim_hold", "u", db.call("hold_credits", "u", 30).hold_id, "me")
    arguments, change = WRITES[write]
    forms = db.column(
        "select proname from pg_proc where proname in (%s, %s)", write, f"try_{write}"
    )
    assert write in forms
    for function in forms:
        with db.transaction(force_rollback=True):
            result = db.row(f"select (weir.{function}({arguments})).*")
            assert (result.ok, result.replayed) == (True, False)
            assert db.call("credit_available", "u") == 950 + change
