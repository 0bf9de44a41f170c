"""Lifecycles across an upgrade, and across a dump that has the schema but no rows."""

import subprocess
from datetime import timedelta

import pytest

from pgweir.schema import install_sql
from scripts.build_migration import RELEASED
from tests import support
from tests.listings import TABLE, Listings, problems, quota
from tests.support import Db, raises, schema_dump

RULES = {
    "active": quota(1, "user_id"),
    "bump": {"rate_limits": [{"max_hits": 1, "per": "1 hour", "scope": "subject"}]},
}


@pytest.fixture
def psql(weir_cluster, empty_dsn):
    return lambda script: support.psql(weir_cluster, empty_dsn, input=script.encode())


@pytest.fixture
def other(empty_dsn):
    with Db.open(empty_dsn) as db:
        yield Listings(db)


@pytest.fixture
def restored(listings, other, psql, weir_cluster, weir_dsn):
    """A schema-only copy of a database with the listing lifecycle at its second revision."""
    listings.define()
    listings.define(table="listings", **RULES)
    psql("\n".join(schema_dump(weir_cluster, weir_dsn)))
    return other


@pytest.fixture
def format_1(other, psql):
    psql(RELEASED[0].read_text() + TABLE)
    return other


def assert_enforced(listings):
    listings.add(1, 2)
    listings.apply(1, "publish")
    assert listings.attempt(2, "publish") == ["quota_exceeded"]
    receipt = listings.call("spend_transition_hits", 1, "bump", None, 1).receipt
    with raises("22023", "invalid_receipt"):
        listings.apply(1, "bump", receipt=receipt + "0")
    assert listings.apply(1, "bump", receipt=receipt).ok
    with raises("WR103"):
        listings.db.run("update listings set status = 'closed'")
    assert problems(listings.db) == []


def test_calls_name_the_cure_until_the_rows_are_restored(restored):
    for call in (lambda: restored.add(1), lambda: restored.apply(1, "publish")):
        with raises("22023", "definition_lost") as error:
            call()
        assert "pgweir migrate" in error.message
    assert problems(restored.db) == [error.message]

    restore = "select weir_private.restore_lifecycles()"
    assert [restored.db.column(restore), restored.db.column(restore)] == [["listing"], []]
    assert restored.define(table="listings", **RULES) == ("listing", 2, False)
    assert_enforced(restored)


def test_defining_again_restores_too(restored):
    restored.define(**RULES)
    assert_enforced(restored)


def test_a_new_lifecycle_does_not_take_the_place_of_a_lost_one(restored):
    restored.db.run("create table others (like listings including all)")
    restored.define(name="other", table="others")
    restored.db.run("select weir_private.finish_upgrade(true); insert into others values (1)")
    assert_enforced(restored)
    assert restored.db.call("apply_transition", "other", "1", "publish").ok


def test_a_lost_lifecycle_can_be_dropped(restored):
    restored.db.call("drop_lifecycle", "listing")
    restored.add(1, status="anything")
    assert problems(restored.db) == []


@pytest.mark.parametrize(
    ("change", "undo"),
    [
        ("alter table listings rename to ads", "alter table ads rename to listings"),
        ("alter table listings rename user_id to u", "alter table listings rename u to user_id"),
        ("alter function never rename to no", "alter function no rename to never"),
    ],
)
def test_a_definition_that_no_longer_fits_stops_an_upgrade(listings, db, change, undo):
    listings.define(close={"guards": [listings.function("never", "bool", "return false")]}, **RULES)
    db.run(change)
    with raises("WR102", "invalid_definition"):
        db.run("select weir_private.recompile_lifecycles()")
    db.run(undo)
    assert_enforced(listings)
    assert listings.attempt(1, "close") == ["guard_failed"]


def test_recompiling_leaves_revisions_and_detached_lifecycles_alone(listings, db):
    db.run("alter table listings add review text")
    listings.define(), listings.define(name="review", column="review")
    db.call("detach_lifecycle", "review")
    state = """select (select array_agg(l order by lifecycle)::text from weir.lifecycles l) l,
                      array_agg(tgname || tgenabled::text order by tgname) from pg_trigger"""
    before = db.row(state)
    db.run("select weir_private.recompile_lifecycles()")
    assert db.row(state) == before


def test_an_upgrade_keeps_the_meaning_of_a_duration_that_is_now_refused(format_1, psql):
    format_1.define(active={"ttl": "1,5 hours", "expires_via": "expire"})
    psql(install_sql())
    # The upgrade has put the definition in the schema, so even its rows can be lost.
    format_1.db.run("truncate weir_private.lifecycles cascade")
    format_1.db.run("select weir_private.restore_lifecycles()")
    format_1.add(1, status="active")
    status = format_1.status(1)
    assert status.expires_at - status.entered_at == timedelta(hours=29)


def test_a_format_1_lifecycle_without_rows_is_named_and_can_be_defined_again(format_1, psql):
    format_1.db.run("create table others (like listings including all)")
    format_1.define(name="o'th\\er", table="others"), format_1.define(**RULES)
    format_1.db.run(
        "truncate weir_private.lifecycles, weir_private.receipt_secret restart identity cascade"
    )
    psql(install_sql())

    with raises("22023", "definition_lost") as error:
        format_1.add(1)
    assert error.message.endswith("restore; define it again")
    assert error.message in problems(format_1.db)
    format_1.define(**RULES), format_1.define(name="o'th\\er", table="others")
    assert_enforced(format_1)


def test_the_cure_that_an_upgrade_names_works_on_format_1(format_1, psql):
    format_1.define(**RULES)
    format_1.db.run("alter table listings rename to ads")
    with raises("WR102", "invalid_definition") as error, format_1.db.transaction():
        format_1.db.run(install_sql())
    assert "detach it, define it again" in error.message
    format_1.db.call("detach_lifecycle", "listing")
    format_1.define(table="ads", **RULES)
    psql(install_sql())
    assert problems(format_1.db) == []


def test_a_full_restore_that_renumbers_columns_still_fits(
    listings, other, psql, weir_cluster, weir_dsn
):
    listings.db.run("alter table listings drop title")
    listings.define(close={"snapshots": ["price"]}, **RULES)
    listings.add(9, status="active", price=5)
    listings.apply(9, "close", changes={"price": 6})
    psql(subprocess.check_output([weir_cluster.binaries / "pg_dump", weir_dsn], text=True))
    assert_enforced(other)

    other.db.run("alter table listings rename price to fee")
    other.define(close={"snapshots": ["fee"]})
    assert other.undo(9) == []
    assert other.db.value("select fee from listings where id = 9") == 5
