import asyncio
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import pgweir
from tests.listings import codes, quota
from tests.support import every_isolation, raises, wait_until

COST = {"costs": {"amount": 1, "owner": {"column": "user_id", "prefix": "user:"}}}
FULL = ["quota_exceeded"]


def rate(max_hits):
    return {"rate_limits": [{"max_hits": max_hits, "per": "1 hour", "scope": "actor"}]}


def batch(db, keys, transition="publish", form="apply_transitions", **options):
    return db.call_rows(form, "listing", [str(key) for key in keys], transition, **options)


def outcomes(results):
    return [codes(result) for result in results]


def test_subjects_are_decided_in_the_order_given(listings, db):
    listings.define(active=quota(2, "user_id"))
    listings.add(1, 2, 3)
    results = batch(db, [3, "03", "x", "+2", 1], changes={"price": 5})
    assert [(r.subject, r.ok, codes(r)) for r in results] == [
        ("3", True, []),
        ("03", False, ["not_from_current_state"]),
        ("x", False, ["unknown_subject"]),
        ("+2", True, []),
        ("1", False, FULL),
    ]
    assert db.column("select price from listings order by id") == [None, 5, 5]
    assert db.value("select count(*) from weir_private.quota_bounds") == 0
    assert batch(db, []) == []


@pytest.mark.parametrize(
    ("subjects", "code", "position"),
    [
        (["1", None], "missing_argument", 2),
        (["1", "1", ""], "key_empty", 3),
        (["1", "9" * 251], "key_too_long", 2),
        (["1"] * 10_001, "batch_too_large", None),
        ([["1"], ["1"]], "invalid_batch", None),
        (None, "missing_argument", None),
    ],
)
def test_bad_subjects_change_nothing(listings, db, subjects, code, position):
    listings.define()
    listings.add(1)
    with raises("22023", code) as error:
        db.call_rows("try_apply_transitions", "listing", subjects, "publish")
    assert (error.detail.get("position"), listings.kinds(1)) == (position, ["creation"])


def test_an_atomic_batch_is_all_or_nothing(listings, db):
    listings.define(publish=COST | rate(2))
    listings.add(1, 2, 3)
    db.call("add_credits", "user:1", 10)
    with raises("WR002", "transition_denied") as error:
        batch(db, [1, 2, 3], atomic=True, actor="a")
    assert (error.detail["position"], error.detail["subject"]) == (3, "3")
    with db.transaction():
        results = batch(db, [1, 2, 3], form="try_apply_transitions", atomic=True, actor="a")
        assert outcomes(results) == [[], [], ["rate_limited"]]
        assert {(r.ok, r.history_id) for r in results} == {(False, None)}
        assert (db.call("credit_balance", "user:1"), listings.kinds(1)) == (10, ["creation"])
        results = batch(db, [1, 2], form="try_apply_transitions", atomic=True, actor="a")
    assert ([r.ok for r in results], db.call("credit_balance", "user:1")) == ([True, True], 8)


def test_scopes_with_one_hash_keep_their_own_counts(listings, db):
    db.run("alter table listings add owner numeric")
    listings.define(active=quota(2, "owner"))
    listings.add(1, 2, owner=1)
    listings.add(3, owner=-1)
    listings.add(4, 5, owner=-1, status="active")
    assert outcomes(batch(db, [1, 3, 2])) == [[], FULL, []]


@pytest.mark.parametrize("checked", [{}, {"checked": "on_entry"}])
@pytest.mark.parametrize("runs_as", ["hook", "trigger", "nothing"])
def test_a_batch_decides_as_single_calls_do(listings, db, checked, runs_as):
    body = """case l.price
        when 1 then insert into listings (id, user_id, status) select -l.id, 1, 'active'
          where (select count(*) from listings where user_id = 1 and status = 'active') < 5;
        when 2 then delete from listings where user_id = 1 and status = 'active' and id <> l.id;
        when 3 then perform weir.try_apply_transition('listing', (l.id + 1)::text, 'publish');
        when 4 then perform weir.override_state('listing', (l.id % 30 + 1)::text, 'active');
        when 5 then if c.lifecycle is not null then raise 'no'; end if;
        else null; end case"""
    handler = listings.function("meddle", "void", body)
    listings.define(
        active=quota(5, "user_id", **checked),
        publish={"handler": handler} if runs_as == "hook" else {},
    )
    if runs_as == "trigger":
        db.run("""
            create function fire() returns trigger language plpgsql as
            $$ begin perform meddle(new, null); return null; end $$;
            create trigger fire after update on listings for each row
            when (old.status is distinct from new.status) execute function fire()""")
    for seed in range(6):
        dice = random.Random(seed)
        with db.transaction(force_rollback=True):
            for key in range(1, 31):
                listings.add(key, user_id=dice.choice([1, 1, 2]), price=dice.randrange(9))
            keys = dice.choices(range(1, 31), k=40)
            with db.transaction(force_rollback=True):
                singly = [listings.call("try_apply_transition", key, "publish") for key in keys]
                states = listings.states()
            assert [r.denials for r in batch(db, keys)] == [r.denials for r in singly]
            assert listings.states() == states


def test_a_batch_has_the_rights_of_a_single_call(listings, db):
    listings.define(active=quota(5, "user_id"), publish=rate(5))
    listings.add(1)
    listings.add(2, user_id=2)
    with db.transaction(force_rollback=True):
        db.run("""
            create role bulk_user; grant select, update on listings to bulk_user;
            alter table listings enable row level security;
            create policy own on listings using (user_id = 1);
            select weir.grant_access('bulk_user', 'use'); set local role bulk_user""")
        with raises("42501"), db.transaction():
            batch(db, [1], system=True)
        for form in ("try_apply_transitions", "apply_transitions"):
            results = batch(db, [1, 2], form=form, idempotency_key="k")
            assert outcomes(results) == [[], ["unknown_subject"]]
        assert results[0].replayed


@every_isolation
@pytest.mark.parametrize("shared", ["rows", "scopes", "owners", "owners and a rate key"])
def test_opposite_orders_do_not_deadlock(listings, db, connect, isolation, shared):
    """Each batch stops after its first move, until both have got that far or wait for a lock."""
    pause = listings.function("pause", "void", "perform pg_advisory_xact_lock_shared(1)")
    listings.define(
        active=quota(9, "user_id") if shared == "scopes" else {},
        publish={"handler": pause}
        | (COST if "owners" in shared else {})
        | (rate(9) if "rate" in shared else {}),
    )
    for user in (1, 2):
        listings.add(user, user + 2, user_id=user)
        db.call("add_credits", f"user:{user}", 9)
    orders = [[1, 2], [2, 1] if shared == "rows" else [4, 3]]
    rivals = [connect(isolation), connect(isolation)]
    with ThreadPoolExecutor(2) as pool, db.transaction():
        db.run("select pg_advisory_lock(1)")
        calls = [pool.submit(batch, *pair, actor="a") for pair in zip(rivals, orders, strict=True)]
        blockers = "select pg_blocking_pids(%s)"
        wait_until(lambda: all(db.value(blockers, rival.info.backend_pid) for rival in rivals))
        db.run("select pg_advisory_unlock(1)")
    for call, keys in zip(calls, orders, strict=True):
        if call.exception():
            assert (call.exception().sqlstate, isolation == "read committed") == ("40001", False)
            batch(db, keys)
    assert listings.states().count("active") == len({*orders[0], *orders[1]})


@pytest.mark.parametrize(
    ("scope", "room"),
    [("1", 1000), ("n", 1000), ("1", 0.5), ("n % 2 * n", 0.25)],
    ids=["one scope", "many scopes", "fills half way", "a full scope among others"],
)
def test_the_pages_for_a_subject_do_not_grow_with_the_batch(listings, db, scope, room):
    db.run("create index on listings (user_id) where status = 'active'")

    def pages_each(size):
        with db.transaction(force_rollback=True):
            listings.define(active=quota(int(size * room), "user_id"))
            db.run(f"""insert into listings (id, user_id, title)
                       select n, {scope}, repeat('x', 1000) from generate_series(1, {size}) n""")
            plan = db.value("""
                explain (analyze, buffers, format json) select * from weir.apply_transitions(
                  'listing', array(select id::text from listings), 'publish')""")[0]["Plan"]
        db.run("vacuum")
        return (plan["Shared Hit Blocks"] + plan["Shared Read Blocks"]) / size

    small = pages_each(300)
    assert pages_each(1500) < 1.3 * small


def test_apply_many(listings, weir, weir_dsn):
    listings.define(active=quota(2, "user_id"))
    listings.add(1, 2, 3)
    lifecycle = weir.lifecycle("listing")
    with pytest.raises(pgweir.TransitionDenied) as denied:
        lifecycle.apply_many([1, 2, 3], "publish", atomic=True)
    assert (denied.value.codes, denied.value.details["position"]) == (FULL, 3)
    for subjects in ("12", [1, None], [1, 2.5], 1):
        with pytest.raises(pgweir.InvalidArgument):
            lifecycle.apply_many(subjects, "publish")
    results = lifecycle.apply_many(range(1, 4), "publish", actor=7)
    assert [(r.subject, bool(r)) for r in results] == [("1", True), ("2", True), ("3", False)]

    async def close():
        async with pgweir.AsyncWeir(weir_dsn) as client:
            return await client.lifecycle("listing").apply_many([2, 1], "close", atomic=True)

    assert [result.to_state for result in asyncio.run(close())] == ["closed", "closed"]


@pytest.mark.parametrize(
    ("state", "code"), [("WR101", "idempotency_conflict"), ("WR103", "direct_state_write")]
)
def test_an_error_names_the_subject_that_stopped_the_batch(listings, db, state, code):
    listings.define()
    listings.add(7, 8)
    listings.apply(8, "publish", idempotency_key="k" if state == "WR101" else None)
    db.run("""
        create function skip() returns trigger language plpgsql as $$ begin return null; end $$;
        create trigger skip before update on listings for each row when (old.id = 8)
        execute function skip()""")
    with raises(state, code) as error:
        batch(db, [7, 8], "archive", idempotency_key="k")
    assert (error.detail["position"], error.detail["subject"]) == (2, "8")
    assert error.message.startswith('subject 2 ("8"): ')
    assert listings.states() == ["draft", "active"]
