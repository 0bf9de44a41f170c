import uuid
from datetime import UTC, datetime

import pytest
from psycopg import sql
from psycopg.types.json import Jsonb

from tests.listings import Listings, codes, definition, quota
from tests.support import collide, raises

EXPIRY = {"ttl": "1 day", "expires_via": "expire"}


def findings(db, document):
    return [(row.path, row.message) for row in db.call_rows("validate_lifecycle", Jsonb(document))]


@pytest.mark.parametrize(
    ("rules", "path", "message"),
    [
        ({"reopen": {"cooldwn": "1 day"}}, "transitions.reopen.cooldwn", "unknown key"),
        ({"quotas": []}, "quotas", "unknown key"),
        ({"active": quota(1, maximum=2)}, "states.active.quotas[0].maximum", "unknown key"),
        ({"active": {"quotas": [{}]}}, "states.active.quotas[0].max", "required"),
        ({"active": {"quotas": {"max": 1}}}, "states.active.quotas", "list"),
        ({"active": quota(1.5)}, "states.active.quotas[0].max", "whole number"),
        ({"active": quota(-1)}, "states.active.quotas[0].max", "whole number"),
        ({"active": quota({"function": "none"})}, "states.active.quotas[0].max", "no function"),
        ({"active": quota({"column": "title"})}, "states.active.quotas[0].max", "is text"),
        (
            {"active": quota({"column": "price", "x": "y"})},
            "states.active.quotas[0].max",
            "unknown key",
        ),
        ({"active": quota(1, "none")}, "states.active.quotas[0].scope[0]", "no column"),
        ({"active": quota(1, "fee")}, "states.active.quotas[0].scope[0]", "no hash"),
        ({"draft": quota(1, checked="on_entry")}, "states.draft.quotas[0]", "initial state"),
        ({"active": {"min_dwell": "soon"}}, "states.active.min_dwell", "not a duration"),
        ({"active": {"min_dwell": 24}}, "states.active.min_dwell", "not a duration"),
        ({"active": {"min_dwell": "-1 day"}}, "states.active.min_dwell", "not a duration"),
        ({"active": {"min_dwell": "1,5 hours"}}, "states.active.min_dwell", '"1.5 hours"'),
        ({"bump": {"cooldown": "1 500 hours"}}, "transitions.bump.cooldown", '"1500 hours"'),
        ({"active": EXPIRY | {"ttl": "1 day 5"}}, "states.active.ttl", "each number a unit"),
        ({"active": {"stamps": ["title"]}}, "states.active.stamps[0]", "not a timestamp"),
        ({"active": {"ttl": "1 day"}}, "states.active.ttl", "needs expires_via"),
        ({"active": EXPIRY | {"sealed_after": "2 days"}}, "states.active.expires_via", "seal"),
        ({"active": EXPIRY | {"expires_via": "archive"}}, "states.active.expires_via", "run_by"),
        ({"closed": EXPIRY}, "states.closed.expires_via", "lead out"),
        ({"close": {"from": ["archived"]}}, "transitions.close.from", "terminal"),
        ({"close": {"to": "limbo"}}, "transitions.close.to", "no state"),
        ({"close": {"ignores": ["quota"]}}, "transitions.close.ignores[0]", "one of"),
        ({"close": {"not_after": "tomorrow"}}, "transitions.close.not_after", "not an instant"),
        ({"close": {"handler": "x(); drop table y"}}, "transitions.close.handler", "no function"),
        ({"close": {"snapshots": ["status"]}}, "transitions.close.snapshots[0]", "state column"),
        ({"table": "listings; --"}, "table", "no table"),
        ({"table": "pg_catalog.pg_tables", "key": None}, "table", "ordinary table"),
        ({"key": "user_id"}, "key", "not unique"),
        ({"column": "price"}, "column", "text, varchar or an enum"),
        ({"name": "x" * 65}, "name", "1 to 64"),
        ({"initial": None}, "initial", "required"),
    ],
)
def test_a_problem_is_named_with_its_place(listings, db, rules, path, message):
    db.run("alter table listings add fee money")
    assert any(path == at and message in said for at, said in findings(db, definition(**rules)))
    with raises("WR102", "invalid_definition") as error:
        listings.define(**rules)
    assert f"\n  {path}: " in error.message


def test_every_problem_is_listed_at_once(listings):
    with raises("WR102", "invalid_definition") as error:
        listings.define(key="user_id", active={"ttl": "x"}, close={"guard": "f"})
    assert len(error.detail["problems"]) == 4


def test_a_whole_number_may_be_written_with_a_point(listings, db):
    listings.define(
        active=quota(1.0),
        publish={"costs": {"amount": 2.0, "owner": "u"}},
        bump={
            "max_occurrences": 2.0,
            "rate_limits": [{"max_hits": 2.0, "per": "1 hour", "scope": "subject"}],
        },
    )
    listings.add(1, 2)
    db.call("add_credits", "u", 5)
    listings.apply(1, "publish", "bump", "bump")
    assert db.call("credit_balance", "u") == 3
    assert listings.attempt(1, "bump") == ["max_occurrences_reached", "rate_limited"]
    assert listings.attempt(2, "publish") == ["quota_exceeded"]


def each_part(document, path=()):
    yield path
    if isinstance(document, dict | list):
        for key in document if isinstance(document, dict) else range(len(document)):
            yield from each_part(document[key], (*path, str(key)))


def test_no_misshapen_part_gets_past_or_crashes_the_checks(listings, db):
    rich = definition(
        active=quota(5, "user_id") | EXPIRY | {"warn_before": ["1 hour"]},
        publish={
            "rate_limits": [{"max_hits": 1, "per": "1 hour", "scope": "actor"}],
            "costs": {"amount": 1, "owner": {"column": "user_id", "prefix": "u:"}},
        },
    )
    for path in each_part(rich):
        for junk in (1.5, [[0]], {"?": {"?": 0}}):
            broken = db.value(
                "select case when %s = '{}'::text[] then %s else jsonb_set(%s, %s, %s) end",
                list(path),
                Jsonb(junk),
                rich,
                list(path),
                Jsonb(junk),
            )
            with raises("WR102"):
                db.call("define_lifecycle", Jsonb(broken))


def test_attaching_needs_no_backfill_and_unknown_values_are_listed(listings, db):
    db.run("""insert into listings (id, status)
              select n, ('{draft,active,closed,NULL,legacy}'::text[])[n % 5 + 1]
              from generate_series(1, 1000) n""")
    listings.define()
    assert db.value("select count(*) from weir_private.records") == 0
    assert findings(db, definition()) == [
        ("column", '200 row(s) have the undeclared value "legacy", and cannot move')
    ]
    moved = "select (weir.try_apply_transition('listing', id::text, 'archive')).ok from listings"
    assert sum(db.column(moved)) == 800


def test_warnings(listings, db):
    rate = {"rate_limits": [{"max_hits": 1, "per": "1 hour", "scope": "actor"}]}
    document = definition(active=quota(1, "user_id"), name=":" * 60, bump=rate)
    document["states"]["island"] = {}
    warned = dict(findings(db, document))
    assert set(warned) == {"states.island", "states.active.quotas", "transitions.bump.rate_limits"}
    db.run(warned["states.active.quotas"].split("run: ")[1])
    assert "states.active.quotas" not in dict(findings(db, document))


def test_defining_again_changes_nothing_unless_the_document_differs(listings, connect):
    assert [listings.define()[1:] for _ in range(2)] == [(1, True), (1, False)]
    other = Listings(connect())
    other.add(1, status="active")
    other.apply(1, "bump")
    assert listings.define(bump={"max_occurrences": 1})[1:] == (2, True)
    assert other.attempt(1, "bump") == ["max_occurrences_reached"]


def test_a_state_in_use_cannot_be_dropped_even_by_a_hair(listings, weir_dsn):
    listings.define()
    listings.add(1)
    smaller = definition()
    del smaller["states"]["archived"], smaller["transitions"]["archive"]
    with raises("WR102", "invalid_definition") as error:
        collide(
            weir_dsn,
            lambda db: Listings(db).apply(1, "archive"),
            lambda db: db.call("define_lifecycle", smaller),
        )
    assert "states.archived: cannot be dropped: 1 row(s)" in error.message


@pytest.mark.parametrize(
    ("key_type", "key", "spelling"),
    [
        ("smallint", "7", "+007"),
        ("bigint", str(-(2**63)), str(-(2**63))),
        ("uuid", str(uuid.UUID(int=0xABC)), uuid.UUID(int=0xABC).hex.upper()),
        ("varchar(9)", "it's", "it's"),
        ("citext", "Bob", "BOB"),
    ],
)
def test_any_legal_name_and_any_kind_of_key(db, key_type, key, spelling):
    table, columns = '"My App"."Or$$der %s"', ["call", 'sta"te %I', "scope"]
    key_column, state, scope = (sql.Identifier(name).as_string() for name in columns)
    db.run(f"""
        create extension citext; create schema "My App";
        create type "My App"."St ate" as enum ('n''ew', 'pa\\id $$ %s');
        create table {table} (
          {key_column} {key_type} unique, {state} "My App"."St ate", {scope} int, t int,
          counter int, subject int, v_key int, found int, at_most int)""")
    states = {"n'ew": {}, "pa\\id $$ %s": quota(1, "scope", "t", "at_most")}
    pay = {
        "from": "*",
        "to": "pa\\id $$ %s",
        "snapshots": ["t", "subject"],
        "rate_limits": [{"max_hits": 9, "per": "1 day", "scope": "subject"}],
    }
    document = {"name": "o'rder $$ %s", "table": table, "key": "call", "column": columns[1]}
    db.call(
        "define_lifecycle",
        document | {"initial": "n'ew", "states": states, "transitions": {"pay": pay}},
    )
    db.run(sql.SQL("insert into {} values ({})").format(sql.SQL(table), key))
    db.run("set search_path = ''; set standard_conforming_strings = off")

    receipt = db.call("spend_transition_hits", document["name"], spelling, "pay", None, 0).receipt
    assert db.call(
        "apply_transition",
        document["name"],
        spelling,
        "pay",
        changes={"subject": 1},
        receipt=receipt,
    ).ok
    assert db.call("rollback_transition", document["name"], key).ok
    assert db.call("apply_transition", document["name"], spelling, "pay").ok
    assert db.call("adopt_subjects", document["name"], key).seen == 0
    assert set(db.column("select subject from weir.lifecycle_history")) == {key}
    assert codes(db.call("check_transition", document["name"], "other", "pay")) == [
        "unknown_subject"
    ]


def test_two_lifecycles_share_a_table_but_not_a_column(listings, db):
    db.run("alter table listings add review varchar(10)")
    listings.define()
    with raises("WR102"):
        listings.define(name="second")
    listings.define(name="second", column="review")
    listings.add(1)
    db.call("freeze_subject", "second", "1")
    assert listings.attempt(1, "publish") == []
    with raises("WR103"):
        listings.apply(1, "close", changes={"review": "active"})


def test_detaching_keeps_the_records_for_an_altered_table(listings, db):
    listings.define(active=quota(9, "user_id"), bump={"max_occurrences": 1})
    listings.add(1, 2, status="active")
    listings.apply(1, "bump")
    db.call("detach_lifecycle", "listing")
    with raises("22023", "lifecycle_detached"):
        listings.apply(1, "close")
    db.run("""alter table listings alter status type varchar(20);
              alter table listings rename to ads; update ads set status = 'closed' where id = 2""")
    listings.define(table="ads", bump={"max_occurrences": 1})
    assert listings.attempt(1, "bump") == ["max_occurrences_reached"]
    with raises("WR103"):
        db.run("update ads set status = 'active' where id = 2")
    assert listings.attempt(2, "reopen") == []


def test_dropping_a_table_takes_nothing_of_ours_with_it(listings, db):
    db.run("create table others (like listings including all); insert into others values (1)")
    listings.define(active=quota(1, "user_id") | EXPIRY)
    listings.add(1, status="active")
    db.run("drop table listings cascade")
    listings.define(name="other", table="others", active=quota(1, "user_id"))
    assert db.call("apply_transition", "other", "1", "publish").ok
    db.call("drop_lifecycle", "listing")
    assert db.column("select lifecycle from weir.lifecycles") == ["other"]
    assert listings.kinds(1) == ["creation", "transition"]


def test_adoption_gives_old_rows_their_time_and_expiry(listings, db, weir_clock):
    attached = weir_clock.now()
    listings.add(*range(1, 6), status="active")
    db.run("update listings set published_at = '2020-01-01Z' where id = 1")
    listings.define(active=EXPIRY, entered_at={"column": "published_at"})
    weir_clock.advance("1 hour")
    assert listings.status(1).expires_at == datetime(2020, 1, 2, tzinfo=UTC)
    assert listings.status(2).entered_at == attached

    listings.call("set_expiry", 2, None)
    assert db.call("adopt_subjects", "listing", None, 3) == ("3", 3, 2)
    assert db.call("adopt_subjects", "listing", "3", 3) == (None, 2, 2)
    assert db.call("adopt_subjects", "listing").adopted == 0
    listings.sweep()
    assert listings.states() == ["expired"] + ["active"] * 4
