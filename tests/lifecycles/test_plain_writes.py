import pytest

from tests.listings import quota
from tests.support import raises


@pytest.mark.parametrize("rows", ["id = 1", "true"])
def test_a_raw_update_of_the_state_is_refused(listings, db, rows):
    listings.define()
    listings.add(1, 2)
    with raises("WR103", "direct_state_write"), db.transaction():
        listings.apply(1, "publish", "close")
        db.run(f"update listings set status = 'active' where {rows}")
    assert db.run("update listings set title = 'new', status = status").rowcount == 2


def test_the_tables_own_trigger_cannot_change_or_keep_the_state(listings, db):
    listings.define()
    listings.add(1)
    db.run("""
        create function meddle() returns trigger language plpgsql as $$
        begin new.status := new.title; return new; end $$;
        create trigger meddle before update on listings for each row execute function meddle()""")
    with raises("WR103", "direct_state_write"):
        db.run("update listings set title = 'active'")
    for title in ("draft", "archived"):
        with raises("WR103", "direct_state_write"):
            listings.apply(1, "publish", changes={"title": title})


def test_in_log_mode_a_raw_update_is_adopted(listings, db):
    listings.define(direct_writes="log", active={"ttl": "1 day", "expires_via": "expire"})
    listings.add(1)
    db.run("update listings set status = 'active'")
    assert listings.kinds(1) == ["creation", "direct_write"]
    assert listings.status(1).expires_at
    with raises("22023", "unknown_state"):
        db.run("update listings set status = 'limbo'")


@pytest.mark.parametrize("partitioned", [False, True])
def test_the_key_cannot_change(listings, db, partitioned):
    if partitioned:
        db.run("""
            alter table listings rename to model;
            create table listings (like model including all) partition by range (id);
            create table low partition of listings for values from (0) to (10);
            create table high partition of listings default""")
    listings.define(direct_writes="log")
    listings.add(1)
    with raises("WR103", "direct_state_write"):
        db.run("update listings set id = 11")


def test_which_states_a_row_may_be_inserted_in(listings):
    listings.define(publish={"costs": {"amount": 1, "owner": "shop"}})
    listings.add(1)
    listings.add(2, status="archived")
    assert listings.states() == ["draft", "archived"]
    with raises("WR103", "direct_state_write"):
        listings.add(3, status="active")
    with raises("22023", "unknown_state"):
        listings.add(3, status="limbo")
    listings.define(insert_states=["draft"])
    with raises("WR103", "direct_state_write"):
        listings.add(3, status="closed")


@pytest.mark.parametrize("ending", ["delete from listings", "truncate listings"])
def test_a_later_row_with_the_key_starts_afresh(listings, db, ending):
    listings.define(
        active={"ttl": "1 day", "expires_via": "expire"}, publish={"max_occurrences": 1}
    )
    listings.add(1)
    listings.apply(1, "publish", idempotency_key="k")
    listings.call("freeze_subject", 1)
    db.run(ending)
    assert db.value("select count(*) from weir_private.schedules") == 0
    listings.add(1)
    assert not listings.apply(1, "publish", idempotency_key="k").replayed
    assert len(db.call_rows("subject_history", "listing", "1")) == 2


def test_truncating_one_partition_spares_the_others(listings, db):
    db.run("""
        alter table listings rename to model;
        create table listings (like model including all) partition by range (id);
        create table low partition of listings for values from (0) to (10);
        create table high partition of listings default""")
    listings.define()
    listings.add(1, 11)
    db.run("truncate low")
    assert db.column("select subject from weir_private.records") == ["11"]


def test_inserting_and_moving_in_one_statement(listings, db):
    listings.define(active=quota(1), publish={"max_occurrences": 1})
    db.run("""with made as (insert into listings (id) values (1) returning id)
              select weir.apply_transition('listing', id::text, 'publish') from made""")
    assert listings.status(1)[::2][:2] == ("active", 1)


@pytest.mark.parametrize("verb", ["update {} set actor = 'x'", "delete from {}", "truncate {}"])
def test_not_even_the_owner_rewrites_history(db, verb):
    with db.transaction():
        db.call("prune_history", "1 day")
        with raises("WR106", "append_only"), db.transaction():
            db.run(verb.format("weir_private.history"))


@pytest.mark.parametrize("rules", [{}, {"direct_writes": "log"}])
@pytest.mark.parametrize(
    "write",
    [
        "update listings set status = null, price = 5",
        """insert into listings (id, price) values (1, 5), (2, 5)
           on conflict (id) do update set status = excluded.status, price = excluded.price""",
    ],
)
def test_a_null_keeps_the_state(listings, db, rules, write):
    listings.define(**rules)
    listings.add(1, 2)
    listings.apply(2, "publish")
    db.run(write)
    assert listings.states() == ["draft", "active"]
    assert db.column("select price from listings") == [5, 5]
    assert listings.kinds(2) == ["creation", "transition"]
