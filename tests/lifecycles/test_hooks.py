import pytest

from tests.listings import codes
from tests.support import raises


def test_guards_are_all_collected(listings):
    guards = [
        listings.function("priced", "boolean", "return l.price > 0"),
        listings.function(
            "owned", "text", "return case when c.actor <> 'ann' then 'not_yours' end"
        ),
    ]
    listings.define(publish={"guards": guards})
    listings.add(1)
    listings.add(2, price=5)
    assert listings.attempt(1, "publish", actor="bob") == ["guard_failed", "not_yours"]
    assert listings.attempt(2, "publish", actor="ann") == []


def test_hooks_run_in_order_with_the_written_row_and_not_for_a_self_transition(listings, db):
    db.run("create table trace (n serial, said text)")

    def traced(name):
        said = f"concat_ws(' ', '{name}', l.status, c.from_state, c.actor, c.payload)"
        return listings.function(name, "void", f"insert into trace (said) values ({said})")

    hooks = {"on_enter": traced("entered"), "on_exit": traced("exited")}
    handler = {"handler": traced("handled")}
    listings.define(draft=hooks, active=hooks, publish=handler, bump=handler)
    listings.add(1)
    assert (
        listings.attempt(1, "publish", actor="ann", payload="7")
        == listings.attempt(1, "bump")
        == []
    )
    assert db.column("select said from trace order by n") == [
        "exited active draft ann 7",
        "handled active draft ann 7",
        "entered active draft ann 7",
        "handled active active",
    ]


def test_a_failed_handler_undoes_its_transition_and_is_a_refusal(listings, db):
    body = "update listings set title = 'touched'; raise 'out of stock'"
    listings.define(publish={"handler": listings.function("ship", "void", body), "enqueues": ["x"]})
    listings.add(1)
    with db.transaction():
        result = listings.call("try_apply_transition", 1, "publish", idempotency_key="k")
        assert (codes(result), result.denials[0]["error"]) == (["handler_failed"], "out of stock")
        assert db.row("select status, title from listings") == ("draft", None)
    assert (result.version, listings.status(1).version, listings.kinds(1)) == (0, 0, ["creation"])
    with raises("WR002", "transition_denied"):
        listings.apply(1, "publish")


@pytest.mark.parametrize("sqlstate", ["40001", "40P01", "57014", "53100", "55P03"])
def test_conflicts_and_resource_errors_are_raised_not_returned(listings, sqlstate):
    listings.define(
        publish={"handler": listings.function("f", "void", f"raise sqlstate '{sqlstate}'")}
    )
    listings.add(1)
    with raises(sqlstate):
        listings.call("try_apply_transition", 1, "publish")


def test_a_hook_may_move_the_subject_on(listings):
    body = "perform weir.apply_transition(c.lifecycle, l.id::text, 'close')"
    listings.define(
        active={
            "on_enter": listings.function("f", "void", body),
            "ttl": "1 day",
            "expires_via": "expire",
        }
    )
    listings.add(1)
    assert listings.attempt(1, "publish") == []
    assert (listings.status(1).state, listings.status(1).expires_at) == ("closed", None)


def test_the_tables_own_triggers_keep_the_callers_search_path(listings, db):
    db.run("""
        create table audit (status text);
        create function audit() returns trigger language plpgsql as $$
        begin insert into audit values (new.status); return null; end $$;
        create trigger audit after update on listings for each row execute function audit()""")
    listings.define()
    listings.add(1)
    listings.apply(1, "publish")
    assert db.column("select status from audit") == ["active"]
