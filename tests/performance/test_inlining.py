"""A SQL function that the planner does not inline is planned anew in every transaction."""

from psycopg.types.json import Jsonb

REQUEST = {
    "credits": {"owner": "u", "bucket": "usd", "amount": 2, "currency": "USD", "spender": ["a"]},
    "rates": [{"key": key, "max_hits": 9, "per": "1 minute"} for key in "ba"],
    "leases": [{"key": key, "slots": 9} for key in "ba"],
}


def test_a_metered_request_calls_none(db):
    def serve():
        ticket = db.call("admit", Jsonb(REQUEST), metadata=Jsonb({"model": "large"})).ticket
        db.call("settle_admission", ticket, 1, Jsonb({"a": 2}))
        db.call("deduct_credits", "u", 1, bucket="usd", idempotency_key=ticket)

    db.call("configure_money", "usd", "USD", 2)
    db.call("set_allowance", "u", 10_000, bucket="usd")
    db.call("set_budget", "u", ["a"], 10_000, bucket="usd")
    serve()
    db.run("set track_functions = 'all'")
    with db.transaction():
        serve()
        called = db.rows("""
            select l.lanname, array_agg(f.funcname) as names from pg_stat_xact_user_functions f
            join pg_proc p on p.oid = f.funcid join pg_language l on l.oid = p.prolang
            where f.calls > 0 group by 1""")
    assert [row.lanname for row in called] == ["plpgsql"], called
