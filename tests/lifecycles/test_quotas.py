import psycopg
import pytest

from tests.listings import Listings, codes, definition, quota
from tests.support import collide, every_isolation, race, raises


def publish(db, key):
    return Listings(db).call("try_apply_transition", key, "publish")


@every_isolation
def test_thirty_publishes_for_the_last_place(listings, weir_dsn, isolation):
    listings.define(active=quota(5, "user_id"))
    listings.add(*range(100, 104), status="active")
    listings.add(*range(30))
    assert sum(result.ok for result in race(weir_dsn, 30, publish, isolation)) == 1
    assert listings.states().count("active") == 5


def test_another_scope_is_not_held_up(listings, db, connect):
    listings.define(active=quota(5, "user_id"))
    listings.add(1)
    listings.add(2, user_id=2)
    with db.transaction():
        publish(db, 1)
        assert publish(connect(options="-c lock_timeout=100"), 2).ok


@every_isolation
@pytest.mark.parametrize(
    ("column_type", "one", "other"),
    [
        ("integer", None, None),
        ("numeric", "1.0", "1.00"),
        ("citext", "Bob", "bob"),
        ("text collate loose", "Bob", "bob"),
        ("timestamptz", "2026-01-01 12:00+00", "2026-01-01 13:00+01"),
    ],
)
def test_equal_values_share_a_lock_and_a_count(
    listings, db, weir_dsn, isolation, column_type, one, other
):
    db.run(f"""
        create extension citext;
        create collation loose (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
        alter table listings add owner {column_type}""")
    listings.define(active=quota(1, "user_id", "owner"))
    listings.add(1, owner=one)
    listings.add(2, owner=other)
    first, second = collide(weir_dsn, lambda c: publish(c, 1), lambda c: publish(c, 2), isolation)
    assert (first.ok, codes(second)) == (True, ["quota_exceeded"])
    with raises("WR104", "quota_exceeded"):
        listings.add(3, owner=other, status="active")


@every_isolation
def test_a_plain_insert_and_a_transition_wait_for_each_other(listings, weir_dsn, isolation):
    listings.define(active=quota(1, "user_id"))
    listings.add(1)
    with raises("WR104", "quota_exceeded"):
        collide(
            weir_dsn,
            lambda c: publish(c, 1),
            lambda c: Listings(c).add(2, status="active"),
            isolation,
        )


def test_a_snapshot_from_before_the_quota_cannot_enter_it(listings, connect):
    listings.define()
    listings.add(1, 2)
    for limit, enter in enumerate(
        [lambda c: c.apply(2, "publish"), lambda c: c.add(3, status="active")]
    ):
        old = Listings(connect("repeatable read"))
        with raises("40001", "definition_changed"), old.db.transaction():
            old.states()
            listings.define(active=quota(limit, "user_id"))
            enter(old)


def test_a_denial_names_the_quota_that_failed(listings, db):
    db.run("create table plans as select 1 as user_id, 1 as places")
    limit = listings.function(
        "places",
        "integer",
        "return (select places from plans p where p.user_id = l.user_id)",
        False,
    )
    listings.define(
        active={
            "quotas": [
                {"max": 9},
                {"name": "plan", "max": {"function": limit}, "scope": ["user_id"]},
            ]
        }
    )
    listings.add(1, status="active")
    listings.add(2)
    (denial,) = publish(db, 2).denials
    assert (denial["quota"], denial["max"], denial["scope"]) == ("plan", 1, {"user_id": 1})
    assert sorted(db.rows("select quota, scope, used, max from weir.quota_usage")) == [
        ("active", {}, 1, 9),
        ("plan", {"user_id": 1}, 1, 1),
    ]
    listings.add(3, user_id=2)
    with raises("22023", "null_limit"):
        publish(db, 3)


def test_delete_publish_restore_does_not_beat_the_limit(listings, db):
    listings.define(active=quota(1, "user_id"))
    listings.add(1, 2)
    listings.apply(1, "publish")
    db.run("update listings set deleted_at = now() where id = 1")
    listings.apply(2, "publish")
    with raises("WR104", "quota_exceeded"):
        db.run("update listings set deleted_at = null")


WRITES = [
    "insert into {} (id, user_id, status) values (3, 1, 'active')",
    "insert into {} (id, user_id, status) values (3, 7, 'active'), (4, 7, 'active')",
    "update {} set user_id = 1",
    "insert into {} (id) values (2) on conflict (id) do update set user_id = 1",
    "merge into {} using (select) s on false when not matched then insert values (3, 1, 'active')",
]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("target", ["plain", "listings", "old_part", "new_part"])
def test_plain_writes_are_held_to_the_quota(listings, db, write, target):
    if target != "plain":
        db.run("""
            alter table listings rename to model;
            create table listings (like model including all) partition by range (id)""")
    if target in ("listings", "old_part"):
        db.run("create table old_part partition of listings default")
    listings.define(active=quota(1, "user_id"))
    if target == "new_part":
        db.run("create table new_part partition of listings default")
    table = "listings" if target == "plain" else target
    listings.add(1, status="active")
    listings.add(2, status="active", user_id=2)

    with raises("WR104", "quota_exceeded"):
        db.run(write.format(table))
    db.run(f"update {table} set user_id = 3 - user_id")  # a swap
    db.run(f"insert into {table} values (1, 1, 'active') on conflict do nothing")


def test_copy_is_held_to_the_quota(listings, db):
    listings.define(active=quota(1, "user_id"))
    with (
        raises("WR104"),
        db.cursor().copy("copy listings (id, user_id, status) from stdin") as copy,
    ):
        for key in range(3000):
            copy.write_row((key, min(key, 2998), "active"))


def test_bulk_inserts_into_many_scopes_do_not_deadlock(listings, weir_dsn):
    def insert(db, index):
        try:
            db.run(f"""insert into listings (id, user_id, status)
                       select {index} * 1000 + u, u, 'active' from generate_series(1, 200) u
                       order by random()""")
        except psycopg.errors.DeadlockDetected as error:
            raise AssertionError("deadlock") from error

    listings.define(active=quota(6, "user_id"))
    race(weir_dsn, 6, insert)
    assert len(listings.states()) == 1200


def test_rows_over_a_lowered_quota_stay_and_can_be_edited_and_leave(listings, db):
    listings.add(1, 2, 3, status="active")
    listings.define(active=quota(0, "user_id"))
    db.run("update listings set title = 'edited', user_id = 1")
    assert listings.attempt(1, "bump") == listings.attempt(1, "close") == []
    assert listings.attempt(1, "reopen") == ["quota_exceeded"]


def test_on_entry_checks_only_transitions(listings, db):
    listings.define(active=quota(1, "user_id", checked="on_entry"))
    listings.add(1, 2, status="active")
    listings.add(3)
    assert listings.attempt(3, "publish") == ["quota_exceeded"]


def test_a_logged_direct_write_is_held_to_the_quota(listings, db):
    listings.define(active=quota(1, "user_id"), direct_writes="log")
    listings.add(1, 2)
    db.run("update listings set status = 'active' where id = 1")
    with raises("WR104", "quota_exceeded"):
        db.run("update listings set status = 'active' where id = 2")
    assert listings.call("override_state", 2, "active").ok


@pytest.mark.parametrize("checked", ["always", "on_entry"])
@pytest.mark.parametrize("places", [1, 5])
@pytest.mark.parametrize("way", ["changes", "handler", "before", "after"])
def test_entering_while_changing_the_scope_is_an_error(listings, db, way, checked, places):
    move = "update listings set user_id = 2 where id = 1 and user_id = 1"
    rules, options = {}, {}
    if way == "changes":
        options = {"changes": {"user_id": 2}}
    elif way == "handler":
        rules = {"handler": listings.function("move", "void", move)}
    else:
        body = "new.user_id := 2" if way == "before" else move
        db.run(f"""
            create function move() returns trigger language plpgsql as $$
            begin {body}; return new; end $$;
            create trigger move {way} update on listings for each row execute function move()""")
    listings.define(active=quota(places, "user_id", checked=checked), publish=rules)
    listings.add(1)
    listings.add(2, user_id=2, status="active")
    with raises("WR105", "quota_scope_changed"):
        listings.call("try_apply_transition", 1, "publish", **options)
    assert db.row("select status, user_id from listings where id = 1") == ("draft", 1)


def test_a_scope_change_after_entering_is_a_plain_write(listings, db):
    listings.define(active=quota(1, "user_id"))
    listings.add(1)
    listings.add(2, user_id=2, status="active")
    with db.transaction():
        listings.apply(1, "publish")
        with raises("WR104"), db.transaction():
            db.run("update listings set user_id = 2")
        with raises("WR104"), db.transaction():
            listings.apply(1, "bump", changes={"user_id": 2})


def test_a_quota_on_the_initial_state_counts_rows_from_before_the_column(listings, db):
    listings.add(1)
    db.call("define_lifecycle", definition(draft=quota(1)))
    with raises("WR104", "quota_exceeded"):
        listings.add(2)


def test_the_rows_of_an_attached_partition_count_at_once(listings, db):
    db.run("""alter table listings rename to model;
              create table listings (like model including all) partition by range (id)""")
    listings.define(active=quota(1, "user_id"))
    db.run("""insert into model (id, user_id, status)
              values (1, 1, 'active'), (2, 1, 'active'), (3, 1, 'draft');
              alter table listings attach partition model default""")
    assert db.rows("select used, max from weir.quota_usage") == [(2, 1)]
    assert codes(publish(db, 3)) == ["quota_exceeded"]
    with raises("WR104", "quota_exceeded"):
        listings.add(4, status="active")


@every_isolation
def test_the_last_place_of_a_plan_goes_to_one_caller(db, listings, weir_dsn, isolation):
    owner = {"column": "user_id", "prefix": "user:"}
    listings.define(active=quota({"plan": "listings", "owner": owner}, "user_id"))
    listings.add(1, 2)
    db.call("define_plan", {"name": "pro", "values": {"listings": 1}})
    db.call("subscribe", "user:1", "pro")
    first, second = collide(weir_dsn, lambda c: publish(c, 1), lambda c: publish(c, 2), isolation)
    assert (first.ok, codes(second)) == (True, ["quota_exceeded"])


def test_a_quota_follows_the_owners_plan(db, listings):
    owner = {"column": "user_id", "prefix": "user:"}
    listings.define(active=quota({"plan": "listings", "owner": owner}, "user_id"))
    for number in (1, 2):
        listings.add(number, user_id=7)
    assert listings.attempt(1, "publish") == ["quota_exceeded"]
    db.call("define_plan", {"name": "pro", "values": {"listings": 1}})
    db.call("subscribe", "user:7", "pro")
    assert [listings.attempt(number, "publish") for number in (1, 2)] == [[], ["quota_exceeded"]]
