import pytest

from tests.listings import Listings, codes, quota
from tests.support import collide, every_isolation, race, raises


def test_a_transition_moves_the_row_and_is_logged(listings, db):
    listings.define()
    listings.add(7)
    result = listings.apply("007", "publish", actor="ann", reason="ready", payload={"via": "web"})
    assert result._replace(history_id=0) == (True, "draft", "active", 1, 0, False, [], None)
    assert db.row(
        """select subject, kind, transition, from_state, to_state, actor, reason, payload
           from weir.lifecycle_history where history_id = %s""",
        result.history_id,
    ) == ("7", "transition", "publish", "draft", "active", "ann", "ready", {"via": "web"})
    assert listings.states() == ["active"]


@pytest.mark.parametrize(
    ("key", "transition", "code"),
    [
        (9, "nothing", "unknown_subject"),
        ("abc", "publish", "unknown_subject"),
        ("1; drop table listings", "publish", "unknown_subject"),
        (2**63, "publish", "unknown_subject"),
        (2, "nothing", "unknown_transition"),
        (2, "publish", "terminal_state"),
        (1, "close", "not_from_current_state"),
    ],
)
def test_the_first_line_of_denials_stops_the_rest(listings, key, transition, code):
    listings.define()
    listings.add(1)
    listings.add(2, status="archived")
    assert listings.attempt(key, transition, expected_version=99) == [code]
    with raises("WR002", "transition_denied") as error:
        listings.apply(key, transition)
    assert error.detail["denials"][0]["message"] in error.message


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ({"lifecycle": "none"}, "unknown_lifecycle"),
        ({"lifecycle": None}, "missing_argument"),
        ({"subject": None}, "missing_argument"),
        ({"transition": None}, "missing_argument"),
        ({"subject": "1" * 251}, "key_too_long"),
        ({"actor": ""}, "key_empty"),
        ({"reason": "x" * 1001}, "text_too_long"),
        ({"payload": {"a": "x" * 16384}}, "document_too_large"),
        ({"changes": {"nope": 1}}, "invalid_changes"),
        ({"changes": {"status": "archived"}}, "invalid_changes"),
        ({"changes": {"id": 2}}, "invalid_changes"),
        ({"changes": {"price": "x"}}, "invalid_changes"),
        ({"changes": {"price": 2**40}}, "invalid_changes"),
        ({"changes": {"title": "fine", "deadline": "soon"}}, "invalid_changes"),
        ({"changes": "[]"}, "invalid_changes"),
    ],
)
def test_bad_arguments_are_errors_in_the_try_form_too(listings, db, arguments, code):
    listings.define()
    listings.add(1)
    good = {"lifecycle": "listing", "subject": "1", "transition": "publish"}
    with raises("22023", code):
        db.call("try_apply_transition", **good | arguments)


@every_isolation
def test_twenty_connections_fire_one_transition(listings, weir_dsn, isolation):
    def publish(db, _):
        return Listings(db).call("try_apply_transition", 1, "publish")

    listings.define()
    listings.add(1)
    results = race(weir_dsn, 20, publish, isolation)
    assert [result.denials[0]["state"] for result in results if not result.ok] == ["active"] * 19
    assert listings.kinds(1) == ["creation", "transition"]


@every_isolation
@pytest.mark.parametrize(
    ("rule", "code"),
    [
        ({"cooldown": "1 hour"}, "cooldown_active"),
        ({"max_occurrences": 1}, "max_occurrences_reached"),
    ],
)
def test_counters_hold_in_a_race_for_a_row_not_yet_adopted(
    listings, weir_dsn, isolation, rule, code
):
    def bump(db):
        return codes(Listings(db).call("try_apply_transition", 1, "bump"))

    listings.add(1, status="active")
    listings.define(bump=rule)
    assert collide(weir_dsn, bump, bump, isolation) == ([], [code])


@every_isolation
def test_a_freeze_in_flight_stops_a_transition(listings, weir_dsn, isolation):
    listings.define()
    listings.add(1)
    _, result = collide(
        weir_dsn,
        lambda db: Listings(db).call("freeze_subject", 1),
        lambda db: Listings(db).call("try_apply_transition", 1, "publish"),
        isolation,
    )
    assert codes(result) == ["frozen"]


def test_the_dry_run_gives_every_code_and_writes_nothing(listings, db):
    listings.define(active=quota(1), reopen={"cooldown": "1 day"})
    listings.add(1, status="closed")
    listings.apply(1, "reopen", "close")
    listings.add(2, status="active")
    listings.call("freeze_subject", 1)
    with db.transaction():
        db.run("set transaction read only")
        assert not listings.call("check_transition", 1, "reopen").ok
        assert db.value("select pg_current_xact_id_if_assigned()") is None
    assert listings.attempt(1, "reopen") == ["frozen", "cooldown_active", "quota_exceeded"]


def test_a_repeated_key_changes_nothing_even_after_pruning(listings, db, weir_clock):
    listings.define(bump={"cooldown": "1 hour", "max_occurrences": 2})
    listings.add(1, status="active")
    first = listings.apply(1, "bump", idempotency_key="k")
    weir_clock.advance("30 minutes")
    assert db.call("prune_history", "1 minute") == 2
    assert listings.apply(1, "bump", idempotency_key="k") == first._replace(replayed=True)
    assert (listings.kinds(1), listings.attempt(1, "bump")) == ([], ["cooldown_active"])
    weir_clock.advance("30 minutes")
    assert listings.attempt(1, "bump") == []
    with raises("WR101", "idempotency_conflict"):
        listings.apply(1, "close", idempotency_key="k")


def test_who_may_run_what(listings):
    listings.define(publish={"requires_actor": True, "requires_reason": True})
    listings.add(1, 2)
    assert listings.attempt(1, "publish", reason=" ") == ["actor_required", "reason_required"]
    assert listings.attempt(1, "publish", system=True) == []
    assert listings.attempt(1, "expire", expected_version=0) == ["stale_version", "system_only"]
    assert listings.attempt(1, "bump", system=True) == ["system_not_allowed"]
    assert listings.attempt(2, "publish", actor="ann", reason="ok", expected_version=0) == []


def test_changes_and_stamps_go_in_the_same_write(listings, db, weir_clock):
    listings.define(active={"stamps": ["published_at"]})
    listings.add(1)
    published = weir_clock.now()
    listings.apply(1, "publish", changes={"title": "it's %s", "price": 5})
    weir_clock.advance("1 hour")
    listings.apply(1, "bump", changes={"price": None})
    assert db.row("select title, price, published_at from listings") == ("it's %s", None, published)
    assert listings.status(1).entered_at == published


def test_list_transitions_is_enough_to_draw_the_buttons(listings, db, weir_clock):
    listings.define(active={"min_dwell": "1 hour"}, bump={"ignores": ["min_dwell"]})
    listings.add(1, status="active")
    options = db.call_rows("list_transitions", "listing", "1")
    later = weir_clock.advance("1 hour")
    assert [(o.transition, o.to_state, codes(o), o.retry_at) for o in options] == [
        ("archive", "archived", ["min_dwell_not_reached"], later),
        ("bump", "active", [], None),
        ("close", "closed", ["min_dwell_not_reached"], later),
        ("expire", "expired", ["system_only", "min_dwell_not_reached"], None),
    ]


def test_an_override_passes_every_rule_and_is_logged(listings):
    listings.define(active=quota(0))
    listings.add(1, status="archived")
    listings.call("freeze_subject", 1)
    assert listings.call("override_state", 1, "active", "root", "support case").ok
    assert listings.kinds(1) == ["creation", "freeze", "override"]
    with raises("22023", "unknown_state"):
        listings.call("override_state", 1, "limbo")
    with raises("22023", "unknown_subject"):
        listings.call("override_state", 2, "active")
