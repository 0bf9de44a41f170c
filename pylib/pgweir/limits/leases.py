"""Leases. Every call commits by itself, so that no open transaction holds up a renewal."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from pgweir.blocks.block import Block, Pending, wrong_with
from pgweir.blocks.keeper import Keeper
from pgweir.blocks.unused import give_back
from pgweir.calls.call import Call, Rows, build, call, repeatable, scalar, side_call
from pgweir.calls.cancellation import despite_cancellation, take_or_give_back
from pgweir.calls.executor import AsyncExecutor, Executor
from pgweir.calls.group import CallGroup, E, operation
from pgweir.calls.keys import Key, key_text
from pgweir.calls.values import Duration, duration, whole
from pgweir.errors import InvalidArgument, Refused


@dataclass(frozen=True, slots=True)
class LeaseResult:
    """A slot that was taken. It is always true, since a refusal raises LeaseHeld."""

    token: int
    """Renews and releases the slot. A key's tokens rise for ever, so they can fence."""
    expires_at: datetime
    """When the slot comes free, unless it is renewed."""


class LeaseHeld(Refused):
    """Every slot of the key is taken. `retry_at` is when one lapses if nobody renews it."""

    sqlstate = "WR005"
    code = "lease_held"


class HeldLease(Block[E]):
    """The slot of a `with weir.lease(...)` block, which is renewed until the block ends."""

    token: int
    """A key's tokens rise for ever, so they can fence."""
    _noun = "lease"

    def __init__(self, lease: "Lease[E]", token: int, seconds: float, asked_at: float) -> None:
        super().__init__(lease._executor, f"lease {lease.key!r}")
        self._lease, self.token = lease, token
        self._lasts(seconds, asked_at)

    def _renewing(self) -> Call[None]:
        asked_at = time.monotonic()

        def decode(rows: Rows) -> None:
            if scalar(rows):
                self._lasts(self._term, asked_at)
            else:
                self._lapse()

        return repeatable("renew_lease", decode, self._lease.key, self.token, self._lease._ttl)

    def _finishing(self) -> Call[None]:
        stored = self._storing()
        key, token = self._lease.key, self.token
        return side_call(repeatable("release_lease", lambda _: stored(True), key, token))

    def _abandoning(self) -> list[Call[Any]]:
        return [self._finishing()]


class Lease(CallGroup[E]):
    """A key that at most `slots` callers hold at a time. Get one from `weir.lease(...)`.

    `with`, or `async with`, takes a slot or raises LeaseHeld, keeps it alive, and frees it however
    the block ends. Call `weir.lease(...)` anew for each block.
    """

    key: str
    """The key, as it is stored."""

    def __init__(self, executor: E, key: Key, ttl: Duration, slots: int) -> None:
        self._executor = executor
        self.key, self._ttl = key_text("key", key), duration(ttl, "ttl")
        self._slots = whole("slots", slots)
        self._entered = False

    def __enter__(self: "Lease[Executor]") -> HeldLease[Executor]:
        self._held = self._executor.run(self._holding(Executor))
        return self._held.__enter__()

    def __exit__(self: "Lease[Executor]", *exception: object) -> None:
        self._held.__exit__(*exception)

    async def __aenter__(self: "Lease[AsyncExecutor]") -> HeldLease[AsyncExecutor]:
        self._pending = Pending(self._executor, self._holding(AsyncExecutor), "lease")
        return await self._pending.__aenter__()

    async def __aexit__(self: "Lease[AsyncExecutor]", *exception: object) -> None:
        await self._pending.__aexit__(*exception)

    def _holding(self, kind: type) -> Call[HeldLease[E]]:
        if not isinstance(self._executor, kind):
            wrong_with("lease", self._executor)
        if self._entered:
            raise InvalidArgument(
                "this lease has been entered before; call lease() for each block",
                {"code": "lease_in_use"},
            )
        self._entered, asked_at = True, time.monotonic()

        def decode(rows: Rows) -> HeldLease[E]:
            token = self._acquired(rows).token
            return HeldLease(self, token, scalar(rows)["seconds_left"], asked_at)

        return side_call(call("try_acquire_lease", decode, self.key, self._ttl, self._slots))

    @operation
    async def acquire(self) -> LeaseResult:
        """Takes a slot for `ttl`, or raises LeaseHeld. A task cancelled meanwhile keeps none."""
        taking = side_call(
            call("try_acquire_lease", self._acquired, self.key, self._ttl, self._slots)
        )
        executor: Executor | AsyncExecutor = self._executor
        if isinstance(executor, Executor):
            return executor.run(taking)
        return await take_or_give_back(
            executor.run(taking), lambda taken: give_back(executor, [self._releasing(taken.token)])
        )

    @contextmanager
    def keeping(
        self: "Lease[Executor]", token: int, seconds: float, asked_at: float
    ) -> Iterator[HeldLease[Executor]]:
        """Renews a slot that `acquire` gave, for the length of a block, and does not release it.

        It lasts `seconds` from `asked_at`, the monotonic time just before it was asked for.
        """
        held, keepers = HeldLease(self, token, seconds, asked_at), self._executor.for_keeper()
        Keeper.of(keepers).keep(held)
        try:
            yield held
        finally:
            Keeper.of(keepers).forget(held)

    @operation
    def renew(self, token: int) -> Call[bool]:
        """Makes the slot last `ttl` from now. Returns False if it is no longer yours."""
        return side_call(repeatable("renew_lease", scalar, self.key, token, self._ttl))

    @operation
    async def release(self, token: int) -> bool:
        """Frees the slot, even in a cancelled task. Returns False if it was no longer yours."""
        if isinstance(self._executor, Executor):
            return self._executor.run(self._releasing(token))
        return await despite_cancellation(self._executor.run(self._releasing(token)))

    def _releasing(self, token: int) -> Call[bool]:
        return side_call(repeatable("release_lease", scalar, self.key, token))

    def _acquired(self, rows: Rows) -> LeaseResult:
        row = scalar(rows)
        if not row["ok"]:
            message = f"lease {self.key!r} is held until {row['retry_at']}"
            raise LeaseHeld(message, {**row, "key": self.key})
        return build(LeaseResult, row)
