import psycopg
import pytest

ENTRY = "credit_entries (owner, entry_id, bucket, amount, kind, created_at)"
DRAW = "credit_draws (owner, entry_id, grant_id, covers_debt, amount)"
BREACHES = {
    "entry_changes_the_balance": f"insert into {ENTRY} values ('u', 9, 'b', 0, 'add', now())",
    "draw_changes_the_grant": f"insert into {DRAW} values ('u', 9, 1, false, 0)",
    "grant_is_not_overdrawn": "update credit_grants set remaining = -1",
    "hold_is_not_negative": "update credit_holds set amount = -1",
    "capture_is_not_negative": "update credit_holds set captured = -1, settlement = '{}'",
    "settled_hold_has_answer": "update credit_holds set captured = 1",
    "reservation_is_positive": "update credit_pins set amount = 0",
    "scale_fits_bigint": "update credit_currencies set scale = 19",
}


@pytest.mark.parametrize("constraint", BREACHES)
def test_the_tables_refuse_what_no_function_should_write(db, constraint):
    db.call("configure_money", "wallet", "USD", 2)
    db.call("add_credits", "u", 100, expires_at="2999-01-01Z")
    db.call("hold_credits", "u", 10)
    db.run("set search_path = weir_private")
    with pytest.raises(psycopg.errors.CheckViolation, match=f'constraint "{constraint}'):
        db.run(BREACHES[constraint])
