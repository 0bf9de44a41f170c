"""Tasks that share one AsyncWeir, which gathers their calls on hot keys. Some are cancelled."""

import asyncio
import signal
import time
from random import Random

from pgweir import AsyncWeir
from stress import world
from stress.clients.callers import PAUSE_AFTER_FAULT, Caller, Mix
from stress.journal import Operation

_TASKS = 128
_SHARE_WITH_DEADLINE = 0.1
mix = Mix("tasks")


@mix.weight(50)
async def deduct(op: Operation, dice: Random, weir: AsyncWeir) -> None:
    key = dice.choice([op.key, None])
    await weir.credits(world.hot_owner(dice)).deduct(
        world.amount(dice), op.key, idempotency_key=key
    )


@mix.weight(10)
async def spend_budget(op: Operation, dice: Random, weir: AsyncWeir) -> None:
    credits = weir.credits(world.org(dice))
    await credits.deduct(world.amount(dice), op.key, spender=world.spender(dice))


@mix.weight(35)
async def hit(op: Operation, dice: Random, weir: AsyncWeir) -> None:
    op.writes, op.limit_key, op.hits = 0, world.counted_rate(dice), 1
    await weir.rate_limit(op.limit_key, *world.COUNTED).spend()


@mix.weight(3)
async def hold_block(op: Operation, dice: Random, weir: AsyncWeir) -> None:
    op.used = 0
    async with weir.credits(world.hot_owner(dice)).hold(20, "2 minutes", op.key) as hold:
        hold.used = op.used = world.amount(dice)
        await asyncio.sleep(0.005)


@mix.weight(5)
async def ticket_block(op: Operation, dice: Random, weir: AsyncWeir) -> None:
    op.used, op.limit_key = 0, world.streams(dice)
    async with weir.admit(
        weir.credits(dice.choice([world.hot_owner, world.org])(dice)),
        20,
        spender=world.spender(dice),
        rates=[weir.rate_limit("admitted", *world.COUNTED)],
        leases={op.limit_key: world.SLOTS},
        ttl="3 seconds",
        description=op.key,
        idempotency_key=op.key,
    ) as ticket:
        ticket.used = op.used = world.amount(dice)
        op.since = time.time()
        try:
            await asyncio.sleep(0.005)
        finally:
            op.until = min(time.time(), ticket.expires_at.timestamp())


@mix.weight(2)
async def lease_block(op: Operation, dice: Random, weir: AsyncWeir) -> None:
    """The lease outlasts the run, so one that is not given back is still there for the audit."""
    op.writes = 0
    async with weir.lease(op.key, "1 day"):
        await asyncio.sleep(0.005)


async def keep_calling(weir: AsyncWeir, caller: Caller, stopping: asyncio.Event) -> None:
    dice, usual_seconds = caller.dice, 0.05
    for op in caller.operations():
        if stopping.is_set():
            return
        # Deadlines follow the machine's pace, so that they fall in every part of an operation.
        # The second one cancels the task again while it tidies up after the first.
        is_hurried, started = dice.random() < _SHARE_WITH_DEADLINE, time.monotonic()
        first, second = (dice.uniform(0, 3 * usual_seconds) if is_hurried else None for _ in "12")
        with caller.recording(op) as operate:
            async with asyncio.timeout(first), asyncio.timeout(second):
                await operate(op, dice, weir)
        if op.outcome == "accepted":
            usual_seconds += (time.monotonic() - started - usual_seconds) / 10
        elif op.outcome in ("unknown", "error"):
            await asyncio.sleep(PAUSE_AFTER_FAULT)


async def main() -> None:
    """SIGTERM closes the client, so that its keeper can send the ends of blocks that it has."""
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    async with AsyncWeir(pool_size=4) as weir:
        await asyncio.gather(*(keep_calling(weir, Caller(mix, n), stopping) for n in range(_TASKS)))


if __name__ == "__main__":
    asyncio.run(main())
