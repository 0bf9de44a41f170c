import random
from datetime import UTC, datetime, timedelta

import psycopg
import pytest
from psycopg.types.json import Jsonb

from tests.support import collide, every_isolation, race, raises


def deduct_ten(db, _=None):
    return db.call("try_deduct_credits", "u", 10)


@every_isolation
def test_fifty_deductions_of_ten_from_a_hundred(db, weir_dsn, isolation):
    db.call("add_credits", "u", 100)
    results = race(weir_dsn, 50, deduct_ten, isolation)
    assert sum(result.ok for result in results) == 10
    assert {result.available for result in results if not result.ok} == {0}
    assert db.call("credit_balance", "u") == 0


@every_isolation
def test_an_owner_never_seen_before(db, weir_dsn, isolation):
    db.call("configure_credits", -50)
    assert sum(result.ok for result in race(weir_dsn, 50, deduct_ten, isolation)) == 5


@every_isolation
def test_the_first_two_callers_wait_for_each_other(db, weir_dsn, isolation):
    db.call("configure_credits", -10)
    first, second = collide(weir_dsn, deduct_ten, deduct_ten, isolation)
    assert (first.ok, second.ok) == (True, False)


def test_an_old_snapshot_is_a_conflict_and_never_a_lack_of_funds(db, connect):
    old = connect("repeatable read")
    with raises("40001"), old.transaction():
        old.call("credit_balance", "u")
        db.call("add_credits", "u", 10)
        deduct_ten(old)


@every_isolation
def test_two_sets_end_at_their_balance(db, weir_dsn, isolation):
    def set_to_500(racer):
        return racer.call("set_credits", "u", 500)

    db.call("add_credits", "u", 100)
    collide(weir_dsn, set_to_500, set_to_500, isolation)
    assert db.call("credit_balance", "u") == 500


@every_isolation
def test_ten_grants_with_one_key(db, weir_dsn, isolation):
    def grant(racer, _):
        return racer.call("add_credits", "u", 500, idempotency_key="k")

    assert sum(result.replayed for result in race(weir_dsn, 10, grant, isolation)) == 9
    assert db.value("select count(*) from weir.credit_entries") == 1
    with raises("WR101", "idempotency_conflict"):
        db.call("add_credits", "u", 600, idempotency_key="k")


@every_isolation
def test_holds_cannot_reserve_the_same_credit(db, weir_dsn, isolation):
    db.call("add_credits", "u", 100)
    results = race(
        weir_dsn, 12, lambda racer, _: racer.call("try_hold_credits", "u", 30), isolation
    )
    assert sum(result.ok for result in results) == 3


@every_isolation
def test_capture_racing_release_has_one_winner(db, weir_dsn, isolation):
    db.call("add_credits", "u", 1000)
    hold = db.call("hold_credits", "u", 250).hold_id
    with raises("22023", "hold_settled"):
        collide(
            weir_dsn,
            lambda racer: racer.call("capture_hold", "u", hold, 180),
            lambda racer: racer.call("release_hold", "u", hold),
            isolation,
        )
    assert db.call("credit_available", "u") == 820


@every_isolation
def test_racing_refunds_never_exceed_the_deduction(db, weir_dsn, isolation):
    def refund(racer):
        return racer.call("refund_credits", "u", entry, 60)

    db.call("add_credits", "u", 100)
    entry = db.call("deduct_credits", "u", 100).entry_id
    with raises("22023", "refund_too_large"):
        collide(weir_dsn, refund, refund, isolation)


@every_isolation
@pytest.mark.parametrize(
    "call",
    [
        ("try_transfer_credits", "u", "v", 10),
        ("modify_credits_batch", Jsonb([{"owner": "u", "amount": -10}])),
    ],
)
def test_transfers_and_batches_race_for_the_last_credit(db, weir_dsn, isolation, call):
    def take(racer):
        return racer.call(*call).ok

    db.call("add_credits", "u", 10)
    assert collide(weir_dsn, take, take, isolation) == (True, False)


def test_opposite_transfers_and_batches_do_not_deadlock(db, weir_dsn):
    def shuffle(racer, index):
        one, other = ("a", "b") if index % 2 else ("b", "a")
        changes = [{"owner": one, "amount": -1}, {"owner": other, "amount": 1}]
        try:
            for _ in range(25):
                racer.call("transfer_credits", one, other, 1)
                racer.call_rows("modify_credits_batch", Jsonb(changes))
        except psycopg.errors.DeadlockDetected as error:
            raise AssertionError("deadlock") from error

    for owner in "ab":
        db.call("add_credits", owner, 1000)
    race(weir_dsn, 6, shuffle)
    assert db.call("credit_balance", "a") == db.call("credit_balance", "b") == 1000


def test_a_mix_of_everything_at_every_isolation_level_conserves_credit(db, weir_dsn):
    owners, made = ["a", "b", "c"], []
    levels = ["read committed", "repeatable read", "serializable"]

    def one_step(racer, dice):
        """Returns how much credit the step made or destroyed."""
        (owner, other), amount = dice.sample(owners, 2), dice.randint(1, 40)
        soon = datetime.now(UTC) + timedelta(seconds=30)
        match dice.randrange(6):
            case 0:
                added = racer.call(
                    "add_credits", owner, amount, expires_at=dice.choice([None, soon])
                )
                return amount + racer.call("revoke_grant", owner, added.entry_id, 1).requested
            case 1 if (spent := racer.call("try_deduct_credits", owner, amount)).ok:
                return racer.call("refund_credits", owner, spent.entry_id, 1).requested - amount
            case 2 if (hold := racer.call("try_hold_credits", owner, amount)).ok:
                return racer.call("capture_hold", owner, hold.hold_id, amount // 2).requested
            case 3:
                racer.call("try_transfer_credits", owner, other, amount)
            case 4:
                return racer.call("set_credits", owner, amount).requested
            case 5:
                changes = [{"owner": owner, "amount": -amount}, {"owner": other, "amount": 3}]
                rows = racer.call_rows("modify_credits_batch", Jsonb(changes))
                return sum(row.requested for row in rows if row.ok)
        return 0

    def work(racer, index):
        racer.run(f"set default_transaction_isolation = '{levels[index % 3]}'")
        while steps[index] < 40:
            with racer.transaction():
                change = one_step(racer, random.Random(index * 1000 + steps[index]))
            made.append(change)
            steps[index] += 1

    steps = [0] * 6
    db.run(f"alter database {db.info.dbname} set deadlock_timeout = '20ms'")
    race(weir_dsn, 6, work)
    assert len(made) == 240
    assert db.value("select sum(amount) from weir.credit_entries where kind <> 'expiry'") == sum(
        made
    )
    assert not db.rows("""
        select from (select sum(amount) over (partition by owner order by entry_id)
                     from weir.credit_entries) running (balance) where balance < 0""")
