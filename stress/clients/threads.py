"""Threads that share one Weir. They call alone, and in transactions at every isolation level."""

import time
from datetime import UTC, datetime, timedelta
from functools import partial
from random import Random
from typing import get_args

from pgweir import Change, Refused, Weir
from pgweir.credits.plans import OnChange
from pgweir.types import SyncTransaction
from stress import world
from stress.clients.callers import Mix, in_transaction, run_threads
from stress.clients.duels import duel
from stress.journal import Operation

_THREADS = 6
mix = Mix("threads")


# Credits


@mix.weight(120)
def add(op: Operation, dice: Random, weir: Weir) -> None:
    owner, amount = world.top_up(dice)
    expiry = dice.choice([None, datetime.now(UTC) + timedelta(minutes=1)])
    weir.credits(owner).add(amount, op.key, expires_at=expiry, idempotency_key=op.key)


@mix.weight(80)
@in_transaction
def deduct(op: Operation, dice: Random, tx: SyncTransaction) -> None:
    tx.credits(world.user(dice)).deduct(world.amount(dice), op.key)


@mix.weight(40)
@in_transaction
def hold_and_capture(op: Operation, dice: Random, tx: SyncTransaction) -> None:
    credits = tx.credits(world.user(dice))
    hold = credits.hold(world.amount(dice), description=op.key)
    credits.capture(hold.hold_id, world.amount(dice))


@mix.weight(40)
@in_transaction
def transfer(op: Operation, dice: Random, tx: SyncTransaction) -> None:
    (one, other), op.writes = world.two_users(dice), 2
    tx.credits(one).transfer(other, world.amount(dice), op.key, metadata={"moved": True})


@mix.weight(30)
@in_transaction
def batch(op: Operation, dice: Random, tx: SyncTransaction) -> None:
    (one, other), amount, op.writes = world.two_users(dice), world.amount(dice), 2
    change = partial(Change, description=op.key, metadata={"moved": True})
    tx.modify_credits_batch([change(one, -amount), change(other, amount)], atomic=True)


# Allowances and budgets


@mix.weight(150)
def spend_allowance(op: Operation, dice: Random, weir: Weir) -> None:
    weir.credits(f"subscriber:{dice.randrange(world.PLANS)}").deduct(world.amount(dice), op.key)


@mix.weight(5)
@in_transaction
def change_plan(op: Operation, dice: Random, tx: SyncTransaction) -> None:
    number = dice.randrange(world.PLANS)
    owner, amount = f"subscriber:{number}", dice.randint(1, 4) * (25 + 150 * number)
    # A reset starts a new period, so if every owner had them, few periods would end by themselves.
    on_change = dice.choice(
        [way for way in get_args(OnChange) if way != "reset" or number % 4 == 1]
    )
    ((rollover_max,),) = tx.connection.execute(
        "select rollover_max from plans where owner = %s", [owner]
    )
    tx.credits(owner).set_allowance(
        amount, "1 minute", rollover_max=rollover_max, on_change=on_change
    )
    tx.connection.execute(
        """insert into plan_changes (key, owner, version, period_start, amount, on_change)
           select %s, owner, version, period_start, %s, %s
           from weir_private.credit_owners join weir_private.credit_allowances using (owner)
           where owner = %s""",
        [op.key, amount, on_change, owner],
    )


@mix.weight(80)
@in_transaction
def spend_budget(op: Operation, dice: Random, tx: SyncTransaction) -> None:
    tx.credits(world.org(dice)).deduct(world.amount(dice), op.key, spender=world.spender(dice))


@mix.weight(30)
@in_transaction
def refund(op: Operation, dice: Random, tx: SyncTransaction) -> None:
    credits, amount = tx.credits(dice.choice([world.user, world.org])(dice)), world.amount(dice)
    paid = credits.deduct(amount, spender=world.spender(dice))
    credits.refund(paid.entry_id, dice.randint(1, amount), op.key)


# Admission and rate limits


def _admit(op: Operation, dice: Random, weir: Weir, ttl: str) -> tuple[str, float]:
    """Returns a ticket and when it lapses, or raises the refusal."""
    op.limit_key = world.streams(dice)
    ticket = weir.admit(
        weir.credits(world.org(dice)),
        20,
        spender=world.spender(dice),
        leases={op.limit_key: world.SLOTS},
        ttl=ttl,
        description=op.key,
        idempotency_key=op.key,
    )
    op.since = time.time()
    return ticket.id, ticket.expires_at.timestamp()


@mix.weight(40)
def settle_ticket(op: Operation, dice: Random, weir: Weir) -> None:
    """Sometimes twice, as a caller does that missed the first answer."""
    ticket, lapses_at = _admit(op, dice, weir, "3 seconds")
    time.sleep(0.005)
    op.used, op.until = world.amount(dice), min(time.time(), lapses_at)
    for _ in range(dice.choice([1, 1, 2])):
        if not weir.settle_admission(ticket, op.used):
            raise Refused("it lapsed, and could not be paid in full")


@mix.weight(4)
def abandon_ticket(op: Operation, dice: Random, weir: Weir) -> None:
    op.writes = 0
    _, op.until = _admit(op, dice, weir, "0.5 seconds")


@mix.weight(60)
def hit(op: Operation, dice: Random, weir: Weir) -> None:
    op.writes, op.limit_key = 0, f"tight:{dice.randrange(4)}"
    spent = weir.rate_limit(op.limit_key, world.HITS_PER_SECOND, "1 second").spend()
    op.since = spent.reset_at.timestamp() - 1


# Lifecycles


def _next_moves(tx: SyncTransaction, listings: list[int]) -> dict[int, str]:
    query = """select id, case status when 'active' then 'close' else 'publish' end
               from listings where id = any (%s)"""
    return dict(tx.connection.execute(query, [listings]).fetchall())


@mix.weight(60)
@in_transaction
def transition(op: Operation, dice: Random, tx: SyncTransaction) -> None:
    ((listing, move),) = _next_moves(tx, [dice.randrange(world.LISTINGS)]).items()
    tx.lifecycle("listing").subject(listing).apply(move, reason=op.key)


@mix.weight(10)
@in_transaction
def rollback(op: Operation, dice: Random, tx: SyncTransaction) -> None:
    tx.lifecycle("listing").subject(dice.randrange(world.LISTINGS)).rollback(reason=op.key)


def _move_many(op: Operation, dice: Random, tx: SyncTransaction, atomic: bool) -> None:
    moves = _next_moves(tx, dice.sample(range(world.LISTINGS), 6))
    move = dice.choice(list(moves.values()))
    listings = [listing for listing in moves if moves[listing] == move or dice.random() < 0.1]
    dice.shuffle(listings)
    payload = {"all_of": len(listings)} if atomic else None
    results = tx.lifecycle("listing").apply_many(
        listings, move, atomic=atomic, reason=op.key, payload=payload
    )
    op.writes = sum(map(bool, results))


@mix.weight(10)
@in_transaction
def bulk_transition(op: Operation, dice: Random, tx: SyncTransaction) -> None:
    _move_many(op, dice, tx, atomic=False)


@mix.weight(10)
@in_transaction
def atomic_bulk_transition(op: Operation, dice: Random, tx: SyncTransaction) -> None:
    _move_many(op, dice, tx, atomic=True)


@mix.weight(20)
@in_transaction
def plain_insert(op: Operation, dice: Random, tx: SyncTransaction) -> None:
    """Each second has a user of its own, so that there is always a quota about to fill."""
    insert = "insert into listings (user_id, status, key) values (%s, 'featured', %s)"
    tx.connection.execute(insert, [int(time.time()), op.key])


# Jobs


@mix.weight(20)
@in_transaction
def enqueue(op: Operation, dice: Random, tx: SyncTransaction) -> None:
    tx.enqueue("exclusive", {"key": op.key, "lane": dice.randrange(4)})


@mix.weight(1)
def enqueue_subprocess(op: Operation, dice: Random, weir: Weir) -> None:
    weir.enqueue("spawn", {"key": op.key, "cancelled": dice.random() < 0.5})


# Duels


@mix.weight(2)
def duel_for_credit(op: Operation, dice: Random, weir: Weir) -> None:
    op.writes = 0
    contest = "select ok from weir.try_deduct_credits(%s, 1)"
    duel(weir, "select ok from weir.add_credits(%s, 1)", contest, op.key)


@mix.weight(1)
def duel_for_overage(op: Operation, dice: Random, weir: Weir) -> None:
    op.writes = 0
    contest = """select ok from weir.try_deduct_credits(
                   %s, (select amount + overage_max from tiers where plan = 'tier_0'))"""
    duel(weir, "select weir.subscribe(%s, 'tier_0')", contest, op.key)


@mix.weight(2)
def duel_for_quota(op: Operation, dice: Random, weir: Weir) -> None:
    op.writes = 0
    insert = """insert into listings (user_id, status)
                select %s, 'featured' from generate_series(1, {}) returning true"""
    scope = -Random(op.key).getrandbits(60)
    duel(weir, insert.format(world.QUOTA - 1), insert.format(1), scope)


@mix.weight(2)
def duel_for_hit(op: Operation, dice: Random, weir: Weir) -> None:
    op.writes, op.limit_key = 0, op.key
    spend = "select ok from weir.try_spend_rate_limit(%s, 2, '1 day')"
    op.hits = 1 + duel(weir, spend, spend, op.key)


if __name__ == "__main__":
    run_threads(mix, [Weir(pool_size=_THREADS + 2)] * _THREADS)
