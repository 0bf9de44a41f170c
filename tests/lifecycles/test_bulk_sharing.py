"""Batches whose subjects share an owner or a rate key."""

import random

import pytest

from tests.listings import codes, limit, quota
from tests.support import collide, every_isolation

OWNER = {"column": "user_id", "prefix": "user:"}
KEY = "(select key from weir.rate_limits where key ~ ':actor:')"
MOVED_LAST = "select subject from weir.lifecycle_history order by history_id desc limit 1"
BOOKS = [
    "select owner, amount, kind, metadata, spender from weir.credit_entries order by 1, entry_id",
    "select owner, remaining from weir.credit_grants order by owner, entry_id",
    "select owner, spender, used from weir.credit_budgets order by 1, 2",
    "select key, per, hits from weir.rate_limits order by 1, 2",
    "select job from weir.jobs order by 1",
    "select * from weir.verify_credits()",
]


def batch(db, keys, transition="publish", **options):
    subjects = [str(key) for key in keys]
    return db.call_rows("apply_transitions", "listing", subjects, transition, actor="a", **options)


def assert_as_single_calls(listings, keys, transition):
    """Returns the codes that the batch met."""
    db = listings.db
    with db.transaction(force_rollback=True):
        singly = [listings.call("try_apply_transition", key, transition, actor="a") for key in keys]
        books = [db.rows(query) for query in BOOKS]
    results = batch(db, keys, transition)
    assert [result.denials for result in results] == [result.denials for result in singly]
    assert [db.rows(query) for query in BOOKS] == books
    return {code for result in results for code in codes(result)}


def test_a_batch_charges_and_counts_as_single_calls_do(listings, db, weir_clock):
    costs = {"amount": {"column": "price"}, "owner": OWNER, "spender": [{"column": "title"}]}
    rates = [limit(14), limit(16, per="1 day"), limit(2, "subject")]
    listings.define(
        active=quota(30, "user_id"),
        bump={"from": ["draft", "active"], "costs": costs, "rate_limits": rates},
    )
    met = set()
    for seed in range(8):
        dice = random.Random(seed)
        with db.transaction(force_rollback=True):
            for owner in ("user:1", "user:2"):
                db.call("set_allowance", owner, dice.randrange(1, 20))
                db.call("add_credits", owner, dice.randrange(3, 20))
                db.call("hold_credits", owner, 3)
                db.call("set_budget", owner, ["x"], dice.randrange(1, 20))
                db.call("watch_credits", owner, 3, "low")
                db.run("select weir.watch_budget(%s, '{x}', 0.5, 'half')", owner)
            for key in range(1, 16):
                row = {"price": dice.randrange(8), "title": dice.choice("xy")}
                listings.add(key, user_id=dice.choice([1, 1, 2, key]), **row)
            keys = dice.choices(range(1, 16), k=40)
            met |= assert_as_single_calls(listings, keys, "bump")
            db.call("add_credits", "user:1", 1)
            listings.call("rollback_transition", db.value(MOVED_LAST))
            assert db.rows("select * from weir.verify_credits()") == []
    assert met == {"insufficient_credits", "budget_exceeded", "rate_limited"}


@pytest.mark.parametrize(
    "runs_as", ["hook", "trigger", "cascade", "guard", "amount", "policy", "check"]
)
def test_the_users_code_shares_the_owner_and_the_key(listings, db, weir_clock, runs_as):
    db.run(f"""
        create function meddle() returns boolean language plpgsql security definer as $$ begin
          perform weir.try_deduct_credits('user:1', 1);
          perform weir.try_spend_rate_limit(key, 99, '1 hour') from {KEY} k;
          return true;
        end $$;
        create function fire() returns trigger language plpgsql as
          $$ begin perform meddle(); return null; end $$;
        create function spent() returns bigint language sql stable
          return (select sum(amount - remaining) from weir.credit_grants)""")
    rules = {"costs": {"amount": 1, "owner": OWNER}, "rate_limits": [limit(9)]}
    listings.add(*range(1, 9))
    db.call("set_allowance", "user:1", 12)
    fire = "create trigger fire after update on {} for each row execute function fire()"
    match runs_as:
        case "hook":
            rules["handler"] = listings.function("handle", "void", "perform meddle()")
        case "trigger":
            db.run(fire.format("listings"))
        case "cascade":
            db.run(f"""
                update listings set status = 'draft'; alter table listings add unique (id, status);
                create table copies as select id, status from listings; {fire.format("copies")};
                alter table copies add foreign key (id, status) references listings (id, status)
                on update cascade""")
        case "guard":
            rules["guards"] = [listings.function("is_early", "boolean", "return spent() < 3")]
        case "amount":
            amount = listings.function("rising", "bigint", "return spent() + 1", context=False)
            rules["costs"]["amount"] = {"function": amount}
        case "check":
            db.run("alter table listings add check (meddle()) not valid")
    listings.define(publish=rules)
    with db.transaction(force_rollback=True):
        if runs_as == "policy":
            db.run("""
                create role sharer; grant select, update on listings to sharer;
                alter table listings enable row level security;
                create policy meddles on listings using (true) with check (meddle());
                select weir.grant_access('sharer', 'use'); set local role sharer""")
            assert sum(result.ok for result in batch(db, range(1, 9))) == 5
        else:
            assert assert_as_single_calls(listings, range(1, 9), "publish")


@pytest.mark.parametrize(
    "call",
    ["hold_credits('user:1', 1)", f"spend_rate_limit({KEY}, 9, '1 hour')"],
    ids=["owner", "key"],
)
def test_the_check_of_a_domain_shares_the_owner_and_the_key(listings, db, call):
    listings.define(publish={"costs": {"amount": 1, "owner": OWNER}, "rate_limits": [limit(9)]})
    listings.add(1, 2, 3)
    db.call("add_credits", "user:1", 99)
    listings.apply(1, "publish", actor="a")
    db.run(f"""
        create function meddle() returns boolean language sql return (select ok from weir.{call});
        create domain note as text check (value is null or meddle());
        alter table listings add note note""")
    assert all(row.ok for row in batch(db, [2, 3], changes={"note": "x"}))
    assert listings.states() == ["active"] * 3
    assert db.call("credit_balance", "user:1") == 96
    assert db.call_rows("verify_credits") == []


ROOM_FOR_FIVE = {
    "quota": {"active": quota(5, "user_id")},
    "credits": {"publish": {"costs": {"amount": 2, "owner": OWNER}}},
    "rate": {"publish": {"rate_limits": [limit(5)]}},
}


@every_isolation
@pytest.mark.parametrize("part", ROOM_FOR_FIVE)
@pytest.mark.parametrize("taken", [3, 4])
def test_two_batches_share_the_last_room(
    listings, db, weir_dsn, weir_clock, isolation, part, taken
):
    listings.define(**ROOM_FOR_FIVE[part])
    listings.add(*range(8))
    db.call("add_credits", "user:1", 10)
    # The lock rows exist beforehand, so that the rival waits for them and not for an insert.
    listings.apply(0, "publish", actor="a")
    keys = range(1, taken + 1)
    first, second = collide(
        weir_dsn, lambda db: batch(db, keys), lambda db: batch(db, [5, 6, 7]), isolation
    )
    assert all(row.ok for row in first)
    assert [row.ok for row in second] == [taken == 3, False, False]
    assert listings.states().count("active") == 5
    assert db.call("credit_balance", "user:1") == (0 if part == "credits" else 10)
    assert db.call_rows("verify_credits") == []
