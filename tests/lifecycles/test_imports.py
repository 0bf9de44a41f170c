"""How rows come into a table: by inserts and upserts, and past their rules by an import."""

from contextlib import contextmanager

import pytest

from tests.listings import Listings, quota
from tests.support import raises

COST = {"costs": {"amount": 1, "owner": "shop"}}
HISTORY = """select subject, kind, from_state, to_state, actor, reason
             from weir.lifecycle_history order by subject, history_id"""


@pytest.mark.parametrize(
    "rule", [COST, {"guards": ["allow"]}, {"guarded_by_client": True}, {"run_by": "system"}]
)
def test_a_row_is_not_born_behind_a_cost_a_guard_or_a_system_step(listings, db, login, rule):
    listings.function("allow", "boolean", "return true")
    listings.define(publish=rule)
    stranger = Listings(login(None))
    db.run(f"grant insert on listings to {stranger.db.info.user}")
    for state in ("active", "closed", "expired"):
        with raises("WR103", "direct_state_write"):
            stranger.add(1, status=state)
    stranger.add(1, status="archived")
    listings.define(publish=rule, insert_states=["draft", "active"])
    stranger.add(2, status="active")
    assert listings.states() == ["archived", "active"]


@pytest.mark.parametrize("mode", ["refuse", "log"])
@pytest.mark.parametrize("is_required", [False, True])
def test_an_upsert_without_a_state_keeps_the_rows(listings, db, mode, is_required):
    if is_required:
        db.run("alter table listings alter status set not null")
    listings.define(direct_writes=mode)
    listings.add(1)
    listings.apply(1, "publish")
    for values in ("(id, title) values (1, 'a')", "(id, status) values (1, null), (2, null)"):
        db.run(f"""insert into listings as l {values} on conflict (id)
                   do update set status = coalesce(excluded.status, l.status)""")
    db.run("insert into listings (id) values (1), (3) on conflict do nothing")
    assert listings.states() == ["active", "draft", "draft"]
    assert listings.kinds(1) == ["creation", "transition"]


@pytest.fixture
def loader(listings, db, login):
    """A role at the manage level, where `active` is charged for and has one place."""
    active = quota(1, "user_id") | {"ttl": "1 day", "expires_via": "expire"}
    listings.define(active=active, publish=COST)
    db.call("add_credits", "shop", 10)
    user = login("manage")
    db.run(f"grant select, insert, update on listings to {user.info.user}")
    return Listings(user)


@contextmanager
def importing(listings):
    with listings.db.transaction():
        listings.db.call("begin_import", "listing", "admin:1", "From the old shop")
        yield


def assert_rules_hold(listings):
    """Needs a draft 1, and active rows 2 and 3 of users 1 and 2."""
    for sqlstate, statement in [
        ("WR103", "insert into listings (id, user_id, status) values (9, 9, 'active')"),
        ("WR103", "update listings set status = 'expired' where id = 1"),
        ("WR104", "update listings set user_id = 1 where id = 3"),
    ]:
        with raises(sqlstate), listings.db.transaction():
            listings.db.run(statement)


@pytest.fixture
def stocked(loader):
    loader.add(1, 2)
    loader.add(3, user_id=2)
    loader.apply(2, "publish")
    loader.apply(3, "publish")
    return loader


def test_an_import_loads_any_state_over_a_quota_and_logs_it(listings, db, loader, weir_clock):
    loader.add(1)
    with importing(loader):
        loader.db.run("""insert into listings (id, user_id, status)
                         values (2, 1, 'active'), (3, 1, 'active'), (4, 1, null)""")
        with loader.db.cursor().copy("copy listings (id, status) from stdin") as copy:
            copy.write_row([5, "expired"])
        loader.db.run("update listings set status = 'active' where id = 1")
    by = "admin:1", "From the old shop"
    assert db.rows(HISTORY) == [
        ("1", "creation", None, "draft", None, None),
        ("1", "import", "draft", "active", *by),
        ("2", "import", None, "active", *by),
        ("3", "import", None, "active", *by),
        ("4", "import", None, "draft", *by),
        ("5", "import", None, "expired", *by),
    ]
    assert db.call("credit_balance", "shop") == 10
    assert loader.undo(1) == loader.undo(2) == ["not_a_transition"]
    weir_clock.advance("1 day")
    listings.sweep()
    assert listings.states() == ["expired"] * 3 + ["draft", "expired"]


def test_an_import_may_move_rows_into_a_full_scope(listings, db, stocked):
    with importing(stocked):
        stocked.db.run("update listings set user_id = 1")
    assert db.row("select used, max from weir.quota_usage") == (2, 1)


def test_an_import_still_needs_declared_states_and_keeps_keys(stocked):
    for sqlstate, statement in [
        ("22023", "insert into listings (id, status) values (9, 'limbo')"),
        ("22023", "update listings set status = 'limbo'"),
        ("WR103", "update listings set id = id + 10"),
    ]:
        with raises(sqlstate), importing(stocked):
            stocked.db.run(statement)


def test_transitions_meet_every_rule_during_an_import(listings, db, stocked):
    with importing(stocked):
        assert stocked.attempt(1, "publish") == ["quota_exceeded"]
        assert stocked.attempt(2, "expire") == ["system_only"]
        assert stocked.attempt(2, "close") == stocked.attempt(1, "publish") == []
    assert listings.kinds(1) == ["creation", "transition"]
    assert db.call("credit_balance", "shop") == 7


def test_nor_do_a_transitions_changes_pass_a_quota_during_an_import(stocked):
    stocked.apply(2, "close")
    with raises("WR105"), importing(stocked):
        stocked.apply(1, "publish", changes={"user_id": 2})


def test_an_import_is_for_one_transaction(listings, stocked, connect):
    with importing(stocked):
        assert_rules_hold(listings)
        assert_rules_hold(Listings(connect(user=stocked.db.info.user)))
    assert_rules_hold(stocked)
    stocked.db.call("begin_import", "listing")
    assert_rules_hold(stocked)


def test_an_import_ends_on_request_or_with_its_savepoint(stocked):
    with importing(stocked):
        assert stocked.db.call("end_import", "listing")
        assert_rules_hold(stocked)
        assert not stocked.db.call("end_import", "listing")
        with stocked.db.transaction(force_rollback=True):
            stocked.db.call("begin_import", "listing")
        assert_rules_hold(stocked)


def test_an_import_is_for_one_lifecycle(listings, db, stocked):
    db.run("create table others (like listings including all)")
    listings.define(name="other", table="others")
    with stocked.db.transaction():
        stocked.db.call("begin_import", "other")
        assert_rules_hold(stocked)


def test_an_import_needs_the_manage_level_and_a_lifecycle(loader, login):
    for function in ("begin_import", "end_import"):
        with raises("42501"):
            login("use").call(function, "listing")
        with raises("22023", "unknown_lifecycle"):
            loader.db.call(function, "nothing")
