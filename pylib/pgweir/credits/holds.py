"""A hold as a context manager, which bills what was used however the block ends."""

import asyncio
import logging
import secrets
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Generic, NoReturn

from pgweir.credits.refusals import require_ok
from pgweir.credits.renewals import renewals
from pgweir.credits.results import CreditResult, HoldResult, HoldStatus, N
from pgweir.credits.units import Units
from pgweir.db.call import Call, Rows, repeatable, scalar, side_call
from pgweir.db.cancellation import despite_cancellation
from pgweir.db.executor import AsyncExecutor, Executor
from pgweir.db.group import CallGroup, E
from pgweir.db.values import Duration
from pgweir.errors import InvalidArgument, LockTimeout, sqlstate_of
from pgweir.lifecycles.results import with_denials

_IN_FAILED_TRANSACTION = "25P02"
logger = logging.getLogger("pgweir")
_releases: set[asyncio.Task[None]] = set()  # asyncio itself keeps only a weak reference to a task


class Hold(CallGroup[E], Generic[E, N]):
    """Credit that is set aside. Use it in one `with` block, or settle it by its `hold_id`.

    Add to `used` as the work goes on. The hold is kept alive until the block ends, and `used` is
    then captured, even after an exception or a cancellation.

    Entering raises InvalidArgument if the hold is settled, has lapsed or is in another block.
    Leaving raises BudgetExceeded or InsufficientCredits if only part of `used` could be taken.
    """

    hold_id: int
    """What `Credits.capture`, `release` and `extend` take. It is unique for the owner."""
    amount: N
    """How much is held."""
    spender: list[str] | None
    """The path whose budgets count the hold and its capture, if one was given."""
    expires_at: datetime
    """When the hold lapses, as last heard from the server."""
    status: HoldStatus
    """What had become of the hold when it was returned, or when its block ended."""
    replayed: bool
    """True if an earlier call with the same idempotency key placed it."""
    captured: CreditResult[N] | None
    """The result of the capture, once the block has ended."""

    def __init__(
        self,
        executor: E,
        placed: HoldResult[N],
        units: Units[N],
        *,
        owner: str,
        bucket: str,
        spender: list[str] | None,
        ttl: Duration | None,
        allow_overdraft: bool | None,
    ) -> None:
        super().__init__(executor)
        self.hold_id, self.amount = placed.hold_id, _negated(placed.requested)
        self.expires_at, self.status = placed.expires_at, placed.status
        self.replayed, self.captured = placed.replayed, None
        self._owner, self._bucket, self.spender = owner, bucket, spender
        self._units: Units[N] = units
        self._ttl, self._allow_overdraft = ttl, allow_overdraft
        self._identity = owner, placed.hold_id, secrets.token_hex(12)  # the last is the holder
        self._nothing: N = self.amount * 0
        self._used: N = self._nothing
        self._entered = False
        self._shortfall: dict[str, Any] | None = None  # the answer to a finish that left a rest
        self._renew_in: float | None = None  # seconds; None unless the hold is claimed and open

    @property
    def used(self) -> N:
        """What the end of the block will capture. It may exceed `amount`, if the guard allows."""
        return self._used

    @used.setter
    def used(self, amount: N) -> None:
        # Checked here, so that a bad value cannot keep the good ones before it from being billed.
        amount = self._units.exact("used", amount, like=self.amount)
        if amount < 0:
            raise InvalidArgument("used must not be negative")
        self._used = amount

    def __enter__(self: "Hold[Executor, N]") -> "Hold[Executor, N]":
        self._enter_once()
        untyped: Any = self
        if isinstance(untyped._executor, AsyncExecutor):
            _releases.add(task := asyncio.create_task(untyped._abandon_in_background()))
            task.add_done_callback(_releases.discard)
            _wrong_with("AsyncWeir", "async with")
        self._executor.for_side_calls()  # Found now, since only this thread may ask the connection.
        renewals.start(self._renew, self._executor.run(self._claiming()))
        return self

    def __exit__(self: "Hold[Executor, N]", kind: object, error: object, traceback: object) -> None:
        renewals.stop(self._renew)
        if error is None or not self._executor.is_broken():
            with _not_hiding(error):
                self._executor.run(self._finishing(self._used))
                if self._shortfall:
                    self._executor.run(self._refusing(self._shortfall))

    async def __aenter__(self: "Hold[AsyncExecutor, N]") -> "Hold[AsyncExecutor, N]":
        self._enter_once()
        untyped: Any = self
        if isinstance(untyped._executor, Executor):
            with suppress(InvalidArgument):
                for call in self._abandoning():
                    untyped._executor.run(call)
            _wrong_with("Weir", "with")
        try:
            await despite_cancellation(self._claim())
        except asyncio.CancelledError:
            if self._renew_in is not None:
                await despite_cancellation(self._executor.run(self._finishing(self._nothing)))
            raise
        self._renewer = asyncio.create_task(self._keep_alive())
        return self

    async def __aexit__(
        self: "Hold[AsyncExecutor, N]", kind: object, error: object, traceback: object
    ) -> None:
        self._renewer.cancel()
        await despite_cancellation(self._finish(error))

    async def _finish(self: "Hold[AsyncExecutor, N]", body_error: object) -> None:
        if body_error is None or not await self._executor.is_broken():
            with _not_hiding(body_error):
                await self._executor.run(self._finishing(self._used))
                if self._shortfall:
                    await self._executor.run(self._refusing(self._shortfall))

    async def _claim(self: "Hold[AsyncExecutor, N]") -> None:
        await self._executor.for_side_calls()  # Found now, while the block's connection is free.
        await self._executor.run(self._claiming())

    def _enter_once(self) -> None:
        if self._entered:
            code = "hold_in_use" if self.captured is None else "hold_settled"
            raise InvalidArgument(
                f"hold {self.hold_id} has been entered before; place a new one for each block",
                {"code": code, "hold_id": self.hold_id},
            )
        self._entered = True

    def _claiming(self, function: str = "claim_hold") -> Call[float]:
        """A call that claims or renews the hold, and gives the seconds until the next renewal."""

        def decode(rows: Rows) -> float:
            if rows:  # there is none while the claim is in a transaction that has not committed
                claim = scalar(rows)
                self.expires_at = datetime.fromisoformat(claim["expires_at"])
                self._renew_in = min(max(claim["seconds_left"] / 3, 0.01), 3600)
            assert self._renew_in is not None
            return self._renew_in

        return repeatable(function, decode, *self._identity, ttl=self._ttl)

    def _finishing(self, used: N) -> Call[None]:
        def decode(rows: Rows) -> None:
            (row,) = self._units.parse(rows)
            self.captured = with_denials(CreditResult, {**row, "ok": True})
            self.status = "captured" if row["requested"] else "released"
            self._shortfall = None if row["ok"] else {**row, "requested": _negated(used)}

        overdraft = self._allow_overdraft if used else None
        arguments = *self._identity, self._units.amount("used", used)
        return self._units.answering(
            repeatable("finish_hold", decode, *arguments, allow_overdraft=overdraft)
        )

    def _refusing(self, shortfall: dict[str, Any]) -> Call[None]:
        """A call that asks what stands in the way of the unpaid rest, and raises that."""

        def decode(rows: Rows) -> None:
            (check,) = self._units.parse(rows)
            reasons = {"denials": check["denials"], "retry_at": check["retry_at"]}
            require_ok(shortfall | reasons, self._owner, self._bucket)

        unpaid = self._units.amount("unpaid", shortfall["unpaid"])
        arguments = self._owner, unpaid, self._bucket, self._allow_overdraft, self.spender
        return self._units.answering(repeatable("check_deduction", decode, *arguments))

    def _renew(self: "Hold[Executor, N]") -> float | None:
        # The block may be using its own connection just now, so a renewal is a side call.
        try:
            return self._executor.run(side_call(self._claiming("renew_hold")))
        except Exception as error:
            return self._retry_in(error)

    async def _keep_alive(self: "Hold[AsyncExecutor, N]") -> None:
        delay = self._renew_in
        while delay is not None:
            await asyncio.sleep(delay)
            try:
                delay = await self._executor.run(side_call(self._claiming("renew_hold")))
            except Exception as error:
                delay = self._retry_in(error)

    def _retry_in(self, error: Exception) -> float | None:
        """When to repeat a failed renewal; None if the hold has been settled or has lapsed."""
        if isinstance(error, InvalidArgument) or self._renew_in is None:
            return None
        if not isinstance(error, LockTimeout):
            logger.warning("could not renew hold %s of %r: %s", self.hold_id, self._owner, error)
        return self._renew_in / 4

    def _abandoning(self) -> list[Call[Any]]:
        """Calls that release a hold which no block will use. A replayed one is another caller's.

        The claim comes first, and fails if someone with the same key has begun to use the hold.
        """
        return [] if self.replayed else [self._claiming(), self._finishing(self._nothing)]

    async def _abandon(self, executor: AsyncExecutor) -> None:
        with suppress(InvalidArgument):
            for call in self._abandoning():
                await executor.run(call)

    async def _abandon_in_background(self: "Hold[AsyncExecutor, N]") -> None:
        # The error that was raised meanwhile may close the client, so no pool is used. It may also
        # end `asyncio.run`, which cancels every task once and then waits for it.
        try:
            await self._abandon(await self._executor.unpooled())
        except asyncio.CancelledError:
            await self._abandon(await self._executor.unpooled())
            raise


class PendingHold(Generic[N]):
    """A hold of `AsyncWeir` that is not placed yet. Enter it with `async with`, or await it.

    A task that is cancelled meanwhile waits for the server's answer, and releases the hold.
    """

    __slots__ = ("_executor", "_hold", "_placing", "_started")  # so that setting `used` fails

    def __init__(self, executor: AsyncExecutor, placing: Call[Hold[AsyncExecutor, N]]) -> None:
        self._executor, self._started = executor, False
        self._placing: Call[Hold[AsyncExecutor, N]] = placing
        self._hold: Hold[AsyncExecutor, N]

    def __await__(self) -> Generator[Any, None, Hold[AsyncExecutor, N]]:
        return self._place().__await__()

    async def __aenter__(self) -> Hold[AsyncExecutor, N]:
        return await (await self._place()).__aenter__()

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        await self._hold.__aexit__(kind, error, traceback)

    if not TYPE_CHECKING:

        def __enter__(self):
            _wrong_with("AsyncWeir", "async with")

        def __exit__(self, *exception):
            """Never reached, but Python looks for it before it calls `__enter__`."""

    async def _place(self) -> Hold[AsyncExecutor, N]:
        if self._started:
            raise InvalidArgument(
                "this hold has been awaited or entered before; call hold() for each block",
                {"code": "hold_in_use"},
            )
        self._started = True

        async def place() -> None:
            self._hold = await self._executor.run(self._placing)

        # A call that is cut short may still commit, and nobody would know the hold's id.
        try:
            await despite_cancellation(place())
        except asyncio.CancelledError:
            if hasattr(self, "_hold"):
                await despite_cancellation(self._hold._abandon(self._executor))
            raise
        return self._hold


def _negated(amount: N) -> N:
    """The minus sign would round a Decimal to the precision of the caller's context."""
    return amount.copy_negate() if isinstance(amount, Decimal) else -amount


@contextmanager
def _not_hiding(body_error: object) -> Iterator[None]:
    """Lets a block's own error through if its transaction is aborted, so that it can be retried."""
    try:
        yield
    except Exception as error:
        if body_error is None or sqlstate_of(error) != _IN_FAILED_TRANSACTION:
            raise


def _wrong_with(client: str, statement: str) -> NoReturn:
    raise InvalidArgument(
        f"a hold of {client} is entered with `{statement} credits.hold(...)`",
        {"code": "wrong_kind_of_with"},
    )
