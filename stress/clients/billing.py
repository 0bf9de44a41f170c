"""A back office with short timeouts: plans, overage, late usage, orders and groups of jobs."""

from datetime import UTC, datetime, timedelta
from functools import partial
from random import Random

from pgweir import Weir
from pgweir.types import SyncTransaction
from stress import world
from stress.clients.callers import Mix, in_transaction, run_threads
from stress.journal import Operation

_THREADS = 3
_PAUSE = 0.04  # These calls are dear, and would otherwise slow the whole run down.
mix = Mix("billing")


def _some_time_ago(dice: Random, seconds: float) -> datetime:
    return datetime.now(UTC) - timedelta(seconds=dice.uniform(0, seconds))


@mix.weight(3)
def webhooks(op: Operation, dice: Random, weir: Weir) -> None:
    """An event comes twice, and then one that it has overtaken."""
    owner = world.customer(dice)
    older, newer = sorted(_some_time_ago(dice, 5) for _ in "12")
    op.writes, op.limit_key, op.happened_at = 0, owner, newer
    for event in (newer, newer, older):
        weir.subscribe(owner, world.plan_of(event), as_of=event)


@mix.weight(8)
@in_transaction
def spend_into_overage(op: Operation, dice: Random, tx: SyncTransaction) -> None:
    credits, amount = tx.credits(world.customer(dice)), world.amount(dice)
    paid = credits.deduct(amount, op.key)
    if dice.random() < 0.2:
        credits.refund(paid.entry_id, dice.randint(1, amount))


@mix.weight(3)
def late_usage(op: Operation, dice: Random, weir: Weir) -> None:
    """Often of a period that has ended, or whose books are closed. Sometimes it is sent twice."""
    credits, occurred_at = weir.credits(world.customer(dice)), _some_time_ago(dice, 90)
    op.used = world.amount(dice)
    for _ in range(dice.choice([1, 1, 2])):
        credits.record_usage(op.used, occurred_at, op.key, idempotency_key=op.key)


@mix.weight(6)
@in_transaction
def move_order(op: Operation, dice: Random, tx: SyncTransaction) -> None:
    order = dice.randrange(world.ORDERS)
    ((status,),) = tx.connection.execute("select status from orders where id = %s", [order])
    move = "pay" if status == "open" else dice.choice(["ship", "cancel"])
    tx.lifecycle("order").subject(order).apply(move, reason=op.key)


@mix.weight(1)
@in_transaction
def roll_order_back(op: Operation, dice: Random, tx: SyncTransaction) -> None:
    tx.lifecycle("order").subject(dice.randrange(world.ORDERS)).rollback(reason=op.key)


def _enqueue_group(op: Operation, failures: int, tx: SyncTransaction) -> int:
    then, on_failure = ({"job": job, "args": {"group": op.key}} for job in ("then", "on_failure"))
    group_id = tx.open_job_group(then, on_failure)
    for number in range(3):
        tx.enqueue("member", {"fails": number < failures}, group=group_id)
    tx.close_job_group(group_id)
    tx.connection.execute("insert into groups values (%s, %s, %s)", [op.key, group_id, failures])
    return group_id


@mix.weight(1)
def group(op: Operation, dice: Random, weir: Weir) -> None:
    weir.run(partial(_enqueue_group, op, 0))


@mix.weight(1)
def failing_group(op: Operation, dice: Random, weir: Weir) -> None:
    """Its burials race with each other, and sometimes with its cancellation."""
    group_id = weir.run(partial(_enqueue_group, op, dice.randint(1, 3)))
    if dice.random() < 0.5:
        weir.cancel_job_group(group_id)


if __name__ == "__main__":
    client = Weir(lock_timeout=world.SHORT_LOCK_TIMEOUT, timeout=world.SHORT_TIMEOUT)
    run_threads(mix, [client] * _THREADS, _PAUSE)
