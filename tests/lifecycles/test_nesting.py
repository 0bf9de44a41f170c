"""A role at the use level meets every rule, however it nests calls, triggers and plain writes."""

import json

import psycopg
import pytest

from tests.listings import Listings, quota
from tests.support import raises

both_modes = pytest.mark.parametrize("mode", ["refuse", "log"])
COST = {"costs": {"amount": 1, "owner": "shop"}, "rollback_within": "1000 years"}
TRIGGERS = {
    "before row": ("before", "row", "before_row"),
    "before statement": ("before", "statement", "before_statement"),
    "first after row": ("after", "row", "!after_row"),
    "last after row": ("after", "row", "~after_row"),
    "first after statement": ("after", "statement", "!after_statement"),
    "last after statement": ("after", "statement", "~after_statement"),
}
AFTER_TRIGGERS = [trigger for trigger in TRIGGERS if "after" in trigger]


def call(key, transition):
    return f"(select ok from weir.try_apply_transition('listing', '{key}', '{transition}'))"


def add_triggers(db):
    """Triggers on each side of pgweir's. Each runs the statement that `arm` gives it, once."""
    db.run("""
        create function run(statement text) returns boolean language plpgsql as
          $$ begin execute statement; return true; end $$;
        create function fire() returns trigger language plpgsql as $$
        declare
          statement text := current_setting(tg_argv[0], true);
        begin
          if statement <> '' then
            perform set_config(tg_argv[0], '', true);
            execute statement;
          end if;
          return coalesce(new, old);
        end $$""")
    for trigger, (when, level, name) in TRIGGERS.items():
        db.run(f"""create trigger "{name}" {when} insert or update or delete on listings
                   for each {level} execute function fire('{_setting(trigger)}')""")


def _setting(trigger):
    return "armed." + trigger.replace(" ", "_")


def literal(text):
    return "'" + text.replace("'", "''") + "'"


def arm(trigger, statement):
    return f"set local {_setting(trigger)} = {literal(statement)}"


def nested(place, write, expression):
    """A script in which `expression` is evaluated while `write` is under way."""
    if place == "returning":
        return f"{write} returning {expression}"
    if place == "cte":
        return f"with written as ({write} returning id) select {expression} from written"
    return f"{arm(place, f'select {expression}')}; {write}"


BEFORE_OUR_TRIGGERS = ["returning", "cte", "first after row"]


@pytest.fixture
def app(listings, db, login):
    user = login("use")
    db.run(f"grant select, insert, update, delete on listings to {user.info.user}")
    db.call("add_credits", "shop", 100)
    add_triggers(db)
    return Listings(user)


@both_modes
def test_a_call_cannot_vouch_for_a_raw_write(listings, db, app, mode):
    listings.define(direct_writes=mode, active=quota(1), publish=COST)
    listings.add(1, 2)
    app.apply(2, "publish")
    attempts = [
        (1, "active", call(1, "bump")),
        (1, "active", call(1, "close")),
        (1, "active", f"{call(1, 'close')} and {call(1, 'reopen')}"),
        (2, "expired", call(2, "reopen")),
        (2, "expired", call(2, "archive")),
        (2, "draft", call(2, "publish")),
    ]
    for place in BEFORE_OUR_TRIGGERS:
        for key, state, expression in attempts:
            write = f"update listings set status = '{state}' where id = {key}"
            with raises("WR103", "direct_state_write"):
                app.db.run(nested(place, write, expression))
    assert listings.states() == ["draft", "active"]
    assert db.call("credit_balance", "shop") == 99


@both_modes
@pytest.mark.parametrize(
    "function",
    [
        "freeze_subject('listing', '1')",
        "set_expiry('listing', '1', '2999-01-01Z')",
        "schedule_transition('listing', '1', 'close', '2999-01-01Z')",
    ],
)
def test_nor_can_a_call_that_moves_nothing(listings, db, app, mode, function):
    db.call("grant_access", app.db.info.user, "manage")
    listings.define(direct_writes=mode, active={"ttl": "1 day", "expires_via": "expire"})
    listings.add(1)
    write = "update listings set status = 'active'"
    with raises("WR103", "direct_state_write"):
        app.db.run(nested("returning", write, f"(select count(*) from weir.{function})"))


def test_an_earlier_move_in_the_transaction_permits_no_raw_write(listings, app):
    listings.define()
    listings.add(1)
    for moves in (["publish", "close"], ["publish", "bump", "close", "reopen", "close"]):
        with raises("WR103", "direct_state_write"), app.db.transaction():
            app.apply(1, *moves)
            app.db.run("update listings set status = 'active'")
    with raises("WR103", "direct_state_write"), app.db.transaction():
        app.apply(1, "publish")
        app.call("rollback_transition", 1)
        app.db.run("update listings set status = 'active'")


@both_modes
@pytest.mark.parametrize("place", ["returning", "cte", *AFTER_TRIGGERS])
def test_a_write_of_other_columns_may_nest_transitions(listings, db, app, mode, place):
    listings.define(direct_writes=mode, active=quota(1, "user_id"), publish=COST)
    listings.add(1)
    app.db.run(nested(place, "update listings set title = 'new'", call(1, "publish")))
    app.db.run(nested(place, "insert into listings values (2, 2)", call(2, "publish")))
    assert listings.states() == ["active", "active"]
    assert listings.kinds(1) == listings.kinds(2) == ["creation", "transition"]
    assert db.call("credit_balance", "shop") == 98


@both_modes
@pytest.mark.parametrize("trigger", TRIGGERS)
def test_a_trigger_cannot_take_the_place_that_its_transition_was_given(
    listings, db, app, mode, trigger
):
    listings.define(direct_writes=mode, active=quota(1, "user_id"))
    listings.add(1, 2)
    listings.add(3, user_id=2, status="active")
    listings.add(4, status="active", deleted_at="2020-01-01Z")
    for rival in [
        "select weir.apply_transition('listing', '2', 'publish')",
        "insert into listings (id, user_id, status) values (5, 1, 'active')",
        "update listings set user_id = 1 where id = 3",
        "update listings set deleted_at = null where id = 4",
    ]:
        with pytest.raises(psycopg.Error, match="allows 1 in state"):
            app.db.run(f"{arm(trigger, rival)}; select {call(1, 'publish')}")


@pytest.mark.parametrize("place", BEFORE_OUR_TRIGGERS)
def test_a_new_row_cannot_leave_before_its_birth_is_judged(listings, app, weir_clock, place):
    listings.define(publish=COST, reopen=COST, draft={"min_dwell": "1 hour"})
    weir_clock.advance("1 day")
    for state, transition in [("active", "close"), ("expired", "archive"), ("draft", "publish")]:
        write = f"insert into listings (id, status) values (1, '{state}')"
        strict = call(1, transition).replace("try_", "")
        with pytest.raises(psycopg.Error, match=r"inserted in state|must stay"):
            app.db.run(nested(place, write, strict))
    assert listings.states() == []


def test_a_row_that_replaces_another_in_one_statement_starts_afresh(listings, app, weir_clock):
    listings.define(draft={"min_dwell": "1 hour"})
    listings.add(1)
    weir_clock.advance("1 day")
    with raises("WR103", "direct_state_write"):
        app.db.run("""
            with gone as (delete from listings returning id),
                 made as (insert into listings (id) select id from gone returning id)
            select weir.apply_transition('listing', id::text, 'publish') from made""")


def test_so_does_one_that_replaces_a_row_just_adopted(listings, app):
    listings.add(1, status="draft")
    listings.define()
    with app.db.transaction():
        app.apply(1, "publish")
        app.db.run("""with gone as (delete from listings returning id)
                      insert into listings (id) select id from gone""")
    assert app.kinds(1) == ["creation"]


@pytest.mark.parametrize("checked", ["always", "on_entry"])
def test_a_soft_deleted_row_is_not_moved_or_charged(listings, db, app, checked):
    guard = listings.function("never", "boolean", "return l.deleted_at is null")
    listings.define(active=quota(1, checked=checked), publish=COST | {"guards": [guard]})
    listings.add(1, 2)
    app.apply(2, "publish")
    app.db.run("update listings set deleted_at = now()")
    assert app.attempt(1, "publish") == ["deleted"]
    assert app.attempt(1, "publish", changes={"deleted_at": None}) == ["deleted"]
    assert app.attempt(2, "bump") == app.attempt(2, "close") == app.undo(2) == ["deleted"]
    assert listings.attempt(2, "expire", system=True) == ["deleted"]
    assert not any(button.ok for button in app.db.call_rows("list_transitions", "listing", "2"))
    assert db.call("credit_balance", "shop") == 99


def test_a_rollback_that_restores_the_row_meets_the_quota(listings, app):
    listings.define(active=quota(1, checked="on_entry"), close={"snapshots": ["deleted_at"]})
    listings.add(1, 2)
    app.apply(1, "publish")
    app.apply(1, "close", changes={"deleted_at": "2020-01-01Z"})
    app.apply(2, "publish")
    assert app.undo(1) == ["quota_exceeded"]
    app.apply(2, "close")
    assert app.undo(1) == []
    assert app.attempt(1, "bump") == []


@pytest.mark.parametrize("source", [{"column": "price"}, {"function": "allowance"}])
def test_a_negative_max_is_an_error(listings, db, source):
    listings.function("allowance", "integer", "return l.price", context=False)
    listings.define(active=quota(source))
    listings.add(1, price=-1)
    listings.add(2, price=1, status="active")
    listings.apply(2, "close", changes={"price": -1})
    for attempt in [
        lambda: listings.call("check_transition", 1, "publish"),
        lambda: listings.call("try_apply_transition", 1, "publish"),
        lambda: listings.call("try_rollback_transition", 2),
        lambda: listings.add(3, price=-1, status="active"),
    ]:
        with raises("22023", "negative_limit"):
            attempt()


def test_a_denial_shows_only_the_scope_that_the_role_may_select(listings, db, login):
    listings.define(active=quota(1, "user_id", "title"))
    listings.add(1, 2, 3, title="secret")
    listings.apply(3, "publish", "close")
    listings.apply(1, "publish")
    listings.add(4, user_id=2, title="secret", status="active")
    user = login("use")
    db.run(f"""grant select (id, status, user_id), update (status, user_id)
               on listings to {user.info.user}""")
    app = Listings(user)
    denials = [
        *app.call("check_transition", 2, "publish").denials,
        *app.call("try_apply_transition", 2, "publish").denials,
        *app.call("try_rollback_transition", 3).denials,
        *user.value("select denials from weir.list_transitions('listing', '3') where not ok"),
    ]
    with raises("WR104", "quota_exceeded") as error:
        user.run("update listings set user_id = 1 where id = 4")
    assert [denial["scope"] for denial in [*denials, error.detail]] == [{"user_id": 1}] * 5
    assert "secret" not in json.dumps([denials, error.detail, error.message])
    assert "secret" not in str(user.rows("select * from weir.quota_usage"))
    assert listings.call("check_transition", 2, "publish").denials[0]["scope"]["title"] == "secret"


def test_the_users_code_never_runs_under_our_planner_settings(listings, db, app, weir_clock):
    """With scans switched off, a subquery of theirs would look costly enough to start JIT."""
    db.run("""
        create function as_usual(place text) returns boolean language plpgsql as $$
        begin
          if (current_setting('enable_seqscan'), current_setting('enable_bitmapscan'),
              current_setting('plan_cache_mode')) <> ('on', 'on', 'auto') then
            raise warning 'changed in %', place;
          end if;
          raise notice '%', place;
          return true;
        end $$;
        create function look() returns trigger language plpgsql as
          $$ begin perform public.as_usual('trigger'); return new; end $$;
        create trigger look before update on listings for each row execute function look();
        alter table listings enable row level security;
        create policy look on listings using (as_usual('policy'))""")
    guard = listings.function("guard", "boolean", "return public.as_usual('guard')")
    hook = listings.function("hook", "void", "perform public.as_usual('hook')")
    limit = listings.function("cap", "integer", "return public.as_usual('max')::int", context=False)
    rules = {"guards": [guard], "handler": hook, "compensation": hook}
    active = quota({"function": limit}) | {"ttl": "1 day", "expires_via": "expire"}
    listings.define(active=active, publish=rules, expire=rules, insert_states=["draft", "active"])
    seen = set()
    for connection in (db, app.db):
        connection.add_notice_handler(lambda notice: seen.add(notice.message_primary))

    app.add(1)
    app.attempt(1, "publish")
    app.undo(1)
    app.add(2, status="active")
    app.db.call_rows("list_transitions", "listing", "1")
    app.db.call_rows("subject_history", "listing", "1")
    app.kinds(1), app.status(1)
    db.rows("select * from weir.quota_usage")
    weir_clock.advance("1 day")
    listings.sweep()
    assert listings.states() == ["draft", "expired"]
    assert seen == {"policy", "trigger", "guard", "hook", "max"}
