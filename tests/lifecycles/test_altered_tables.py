"""What ALTER does to a lifecycle, and partitions and children that are added later."""

import json

import pytest
from psycopg.types.json import Jsonb

from tests.listings import Listings, definition, problems, quota
from tests.support import raises

RULES = definition(
    active=quota(1, "user_id")
    | {"stamps": ["published_at"], "ttl": {"column": "deadline"}, "expires_via": "expire"},
    publish={"snapshots": ["title"], "costs": {"amount": {"column": "price"}, "owner": "shop"}},
)


def renamed(old, new):
    return json.loads(json.dumps(RULES).replace(f'"{old}"', f'"{new}"'))


def swap(first, second):
    steps = [(first, "spare"), (second, first), ("spare", second)]
    return "; ".join(f"alter table listings rename {old} to {new}" for old, new in steps)


@pytest.fixture
def live(listings, db):
    """Two listings, of which the first is published, on a connection with warm plans."""
    db.run("alter table listings add note text, add other_id integer")
    db.call("define_lifecycle", RULES)
    listings.add(1, 2, price=0, title="old")
    listings.apply(1, "publish", changes={"title": "new"})
    return listings


def assert_outdated(db, connect, named, table="listings"):
    for session in (db, connect()):
        for statement in (
            "select weir.apply_transition('listing', '1', 'close')",
            "select weir.check_rollback('listing', '1')",
            "select weir.apply_transitions('listing', '{1}', 'close')",
            "select weir.adopt_subjects('listing')",
            f"update {table} set note = 'x'",
            f"insert into {table} default values",
            f"delete from {table}",
        ):
            with raises("22023", "lifecycle_outdated") as error:
                session.run(statement)
            assert named in error.message
    assert problems(db) == [error.message]


@pytest.mark.parametrize(
    "column",
    ["id", "status", "user_id", "deleted_at", "published_at", "deadline", "price", "title"],
)
def test_a_column_is_renamed_by_defining_again(live, db, connect, column):
    db.run(f"alter table listings rename {column} to moved")
    assert_outdated(db, connect, f'"{column}"')
    db.call("define_lifecycle", renamed(column, "moved"))
    assert problems(db) == []
    assert live.attempt(2, "publish") == ["quota_exceeded"]
    assert live.undo(1) == []
    db.run(f"alter table listings rename moved to {column}")
    assert db.row("select title, published_at from listings where id = 1") == ("old", None)


@pytest.mark.parametrize(
    ("change", "table"),
    [
        ("alter table listings rename to ads", "public.ads"),
        ("create schema shop; alter table listings set schema shop", "shop.listings"),
        ("alter schema public rename to shop", "shop.listings"),
    ],
)
def test_the_table_is_renamed_by_defining_again(live, db, connect, change, table):
    db.run(change)
    assert_outdated(db, connect, table, table)
    db.call("define_lifecycle", renamed("public.listings", table))
    assert (live.undo(1), problems(db)) == ([], [])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("alter table listings alter user_id type bigint", "user_id"),
        ("alter table listings alter price type bigint", "price"),
        ("alter table listings alter published_at type timestamp", "published_at"),
        ("alter table listings alter status set not null", "status"),
        ("alter table listings drop deleted_at cascade, add deleted_at date", "deleted_at"),
        (f"update listings set other_id = 1; {swap('user_id', 'other_id')}", "user_id"),
        (f"update listings set note = status; {swap('status', 'note')}", "status"),
        (
            """create table copy (like listings including all); insert into copy table listings;
               alter table listings rename to former; alter table copy rename to listings""",
            "former",
        ),
    ],
)
def test_the_same_document_is_the_cure(live, db, connect, change, named):
    db.run(change)
    assert_outdated(db, connect, named, "former" if named == "former" else "listings")
    assert db.call("define_lifecycle", RULES).changed
    assert problems(db) == []
    assert live.attempt(2, "publish") == ["quota_exceeded"]
    with raises("WR103"):
        db.run("update listings set status = 'closed'")
    assert live.undo(1) == []


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("drop constraint listings_pkey", "id"),
        ("drop status cascade, add status text", "status"),
        ("drop published_at", "published_at"),
    ],
)
def test_what_is_dropped_is_named(live, db, connect, change, named):
    db.run(f"alter table listings {change}")
    assert_outdated(db, connect, f'"{named}"')


def test_other_columns_may_change_freely(live, db):
    db.run("alter table listings add x int default 1 not null, drop note, alter other_id type text")
    assert (live.undo(1), live.attempt(2, "publish"), problems(db)) == ([], [], [])


def test_quota_usage_names_a_renamed_scope(live, db):
    db.run("alter table listings rename user_id to seller_id")
    with raises("22023", "lifecycle_outdated"):
        db.run("table weir.quota_usage")


def test_a_snapshot_from_before_a_rename_leaves_no_verdict_behind(live, db, connect):
    late = connect()
    late.run("begin isolation level repeatable read; select 1")
    db.run(swap("status", "note"))
    with raises("40001"):
        late.run("update listings set status = 'closed'")
    late.run("rollback")
    with raises("22023", "lifecycle_outdated"):
        late.run("update listings set status = 'closed'")


@pytest.mark.parametrize("other", [{"table": "others"}, {"key": "other_id"}, {"column": "note"}])
def test_records_do_not_pass_to_another_table_key_or_column(live, db, other):
    db.run("""update listings set other_id = id + 1; create unique index on listings (other_id);
              create table others (like listings including all)""")
    with raises("WR102", "invalid_definition") as error:
        db.call("define_lifecycle", RULES | other)
    assert [problem["path"] for problem in error.detail["problems"]] == list(other)


def test_an_inheritance_child_stops_the_lifecycle_until_it_leaves(live, db, connect):
    db.run("create table child () inherits (listings)")
    assert_outdated(db, connect, "NO INHERIT")
    live.sweep()
    assert_outdated(db, connect, "NO INHERIT", "child")
    db.run("alter table child no inherit listings")
    assert (live.attempt(2, "publish"), problems(db)) == (["quota_exceeded"], [])


def test_the_sweep_gives_later_partitions_their_triggers(listings, db, connect):
    db.run("""alter table listings rename to model;
              create table listings (like model including all) partition by range (id)""")
    listings.define(active=quota(1, "user_id"))
    db.run("""create table middle partition of listings default partition by range (id);
              create table leaf (like model); alter table middle attach partition leaf default""")
    listings.add(1, status="active")
    with raises("WR104"):
        db.run("insert into leaf (id, user_id, status) values (2, 1, 'active')")
    with raises("WR103"):
        db.run("update leaf set status = 'closed'")

    bare = "select count(*) from weir.check_health() where topic = 'triggers'"
    writer = connect()
    with writer.transaction():
        Listings(writer).add(3)
        listings.sweep()
        assert db.value(bare) > 0
    listings.sweep()
    assert db.value(bare) == 0
    db.run("truncate leaf")
    assert db.value("select count(*) from weir_private.records") == 0


@pytest.mark.parametrize("rules", [{"soft_delete": "v"}, {"active": quota(1, "v")}])
def test_a_virtual_column_is_refused(listings, db, rules):
    if db.info.server_version < 180000:
        pytest.skip("virtual columns came with PostgreSQL 18")
    db.run("alter table listings add v integer generated always as (price + 1) virtual")
    with raises("WR102", "invalid_definition") as error:
        listings.define(**rules)
    assert "is virtual" in error.message


def test_a_body_that_binds_the_row_type_is_warned_of(listings, db):
    guard = "create or replace function priced(l listings, c weir.transition_context) returns bool"
    document = Jsonb(definition(publish={"guards": ["priced"]}))
    db.run(f"{guard} language sql return (l).price > 0")
    (warning,) = db.call_rows("validate_lifecycle", document)
    assert "priced has a SQL-standard body" in warning.message
    with raises("0A000"):
        db.run("alter table listings alter price type bigint")
    db.run(f"{guard} language sql as 'select l.price > 0'")
    assert db.call_rows("validate_lifecycle", document) == []
    db.run("alter table listings alter price type bigint")
