import pytest


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        ("update credit_subtotals set balance = balance + 1", "subtotal"),
        ("update credit_owners set version = 1", "version"),
        ("update credit_grants set remaining = remaining - 1", "grant_remaining"),
        ("update credit_owners set extras_in = null", "extras_in"),
        ("delete from credit_grants", "grant_remaining"),
        ("update credit_grants set grant_id = 999", "grant_without_entry"),
        ("update credit_grants set remaining = 9999", "grants_exceed_balance"),
        ("update credit_draws set amount = amount * 2", "draws"),
        ("update credit_holds set captured = null, settlement = null", "hold_capture"),
        ("update credit_pins set amount = amount + 1", "hold_pins"),
        ("update credit_entries set amount = 99 where kind = 'refund'", "refunds_exceed_deduction"),
        ("delete from credit_entries where owner = 'v'", "transfer"),
        ("delete from credit_entries where kind = 'deduct'", "idempotency_result"),
    ],
)
def test_damage_to_anything_derived_is_found(db, damage, problem):
    db.call("add_credits", "u", 100, expires_at="2999-01-01Z")
    for _ in range(10):
        db.call("add_credits", "u", 1)
    db.call("refund_credits", "u", db.call("deduct_credits", "u", 5, idempotency_key="k").entry_id)
    db.call("capture_hold", "u", db.call("hold_credits", "u", 5).hold_id)
    db.call("hold_credits", "u", 5)
    db.call("transfer_credits", "u", "v", 1)

    with db.transaction(force_rollback=True):
        db.run("set local session_replication_role = replica; set local search_path = weir_private")
        db.run(damage)
        assert problem in {row.problem for row in db.call_rows("verify_credits", "u")}
        assert db.call_rows("verify_credits", "someone else") == []
