"""`renamed_from` on states and transitions."""

import json
import re

import pytest

from tests.listings import codes, definition
from tests.support import raises

RULES = definition(
    active={"ttl": "9 days", "expires_via": "expire"},
    bump={"cooldown": "1 hour", "max_occurrences": 1},
    publish={"rate_limits": [{"max_hits": 1, "per": "1 day", "scope": "actor"}]},
)
ENUM = """create type stage as enum ('draft', 'active', 'closed', 'expired', 'archived');
          alter table listings alter status type stage using null"""


def renamed(names, document=RULES):
    """The document with these old names replaced by new ones, each marked as renamed."""
    text = re.sub(r'"(\w+)"', lambda m: f'"{names.get(m[1], m[1])}"', json.dumps(document))
    document = json.loads(text)
    for old, new in names.items():
        (document["states"] | document["transitions"])[new]["renamed_from"] = old
    return document


@pytest.mark.parametrize("column", ["select", ENUM])
@pytest.mark.parametrize(
    "names",
    [
        {"active": "live", "draft": "new", "bump": "lift", "publish": "post", "close": "end"},
        {"active": "draft", "draft": "active", "bump": "publish", "publish": "bump"},
        {"draft": "active", "active": "live", "publish": "close", "close": "end"},
    ],
    ids=["plain", "swap", "chain"],
)
def test_everything_follows_and_goes_back(listings, db, names, column):
    def now(name):
        return names.get(name, name)

    db.run(column)
    if column == ENUM:
        db.run("alter type stage add value 'live'; alter type stage add value 'new'")
    db.call("define_lifecycle", RULES)
    listings.add(1, 2)
    listings.apply(1, "publish", actor="ann", idempotency_key="k")
    listings.apply(1, "bump")
    listings.call("schedule_transition", 1, "close", "2999-01-01Z")
    before, history = listings.status(1), db.rows("table weir.lifecycle_history")

    assert [db.call("define_lifecycle", renamed(names)).changed for _ in "12"] == [True, False]
    db.run("select weir_private.recompile_lifecycles()")
    db.call("define_lifecycle", renamed(names) | {"direct_writes": "refuse"})
    assert listings.states() == [now("active"), now("draft")]
    assert listings.status(1) == before._replace(state=now("active"))
    assert db.rows("table weir.lifecycle_history") == history
    assert set(db.column("select transition from weir.schedules")) == {"expire", now("close")}
    assert listings.attempt(1, now("bump")) == ["cooldown_active", "max_occurrences_reached"]
    assert codes(listings.call("check_transition", 2, now("publish"), "ann")) == ["rate_limited"]
    replay = listings.apply(1, now("publish"), actor="ann", idempotency_key="k")
    assert (replay.replayed, replay.to_state) == (True, now("active"))
    assert listings.undo(1) == []
    assert db.call_rows("subject_history", "listing", "1")[0].payload["transitions"] == [
        now("bump")
    ]
    assert listings.attempt(1, now("bump")) == []

    back = renamed({}, RULES)
    for old, new in names.items():
        (back["states"] | back["transitions"])[old]["renamed_from"] = new
    db.call("define_lifecycle", back)
    assert listings.states() == ["active", "draft"]
    assert listings.undo(1, to_history_id=min(row.history_id for row in history)) == []
    assert listings.states() == ["draft", "draft"]


@pytest.mark.parametrize(
    "steps",
    [[("active", "live")], [("active", "x"), ("closed", "active"), ("x", "closed")]],
)
def test_values_that_were_renamed_in_the_enum_are_not_renamed_twice(listings, db, steps):
    db.run(ENUM)
    db.call("define_lifecycle", RULES)
    listings.add(1)
    listings.apply(1, "publish")
    before = listings.status(1)
    for old, new in steps:
        db.run(f"alter type stage rename value '{old}' to '{new}'")
    for call in (lambda: listings.apply(1, "close"), lambda: listings.add(2)):
        with raises("22023", "lifecycle_outdated") as error:
            call()
        assert "renamed_from" in error.message
    names = {"active": "live"} if len(steps) == 1 else {"active": "closed", "closed": "active"}
    db.call("define_lifecycle", renamed(names))
    assert listings.status(1) == before._replace(state=names["active"])


def test_a_null_keeps_its_state_when_the_initial_name_goes_to_another(listings, db):
    listings.add(1)
    listings.define()
    db.call("define_lifecycle", renamed({"draft": "new"}, definition()) | {"initial": "active"})
    assert listings.states() == ["new"]


def test_on_a_fresh_database_nothing_is_renamed(listings, db):
    listings.add(1, status="active")
    db.call("define_lifecycle", renamed({"active": "closed", "closed": "active"}))
    assert listings.states() == ["active"]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"active": {"renamed_from": "active"}}, "another name"),
        ({"active": {"renamed_from": "x"}, "closed": {"renamed_from": "x"}}, "too"),
        ({"active": {"renamed_from": "closed"}}, "merged"),
        ({"bump": {"renamed_from": "close"}}, "merged"),
        ({"bump": {"renamed_from": ["close"]}}, "must be text"),
    ],
)
def test_a_bad_rename_is_a_problem(listings, rules, message):
    listings.define()
    with raises("WR102", "invalid_definition") as error:
        listings.define(**rules)
    assert message in error.message
