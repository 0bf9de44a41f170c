"""A bucket of whole credits."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, Unpack, overload

from pgweir.credits.holds import Hold, PendingHold
from pgweir.credits.ledger import GuardedNotes, Ledger, Notes
from pgweir.credits.results import CreditResult, Grant, HoldResult, StatementLine, TransferResult
from pgweir.db.call import Call, Rows, instant, many, one, repeatable, scalar, scalars, select
from pgweir.db.executor import AsyncExecutor, Executor
from pgweir.db.group import E, operation
from pgweir.db.keys import Key
from pgweir.db.values import Duration, whole


class Credits(Ledger[E, int]):
    """One owner's bucket of whole credits, from `weir.credits()`. It needs no creating."""

    def _change(self, verb: str, amount: int, **optional: Any) -> Call[CreditResult[int]]:
        return self._write(
            f"{verb}_credits",
            self._decoder(CreditResult),
            whole("amount", amount),
            bucket=self.bucket,
            **optional,
        )

    @operation
    def balance(self, as_of: datetime | None = None) -> Call[int]:
        """The balance now, or at the aware time `as_of`; 0 for an unknown owner."""
        return repeatable("credit_balance", scalar, self.owner, self.bucket, as_of=as_of)

    @operation
    def available(self) -> Call[int]:
        """The balance less open holds."""
        return repeatable("credit_available", scalar, self.owner, self.bucket)

    @operation
    def buckets(self) -> Call[list[str]]:
        """The buckets in which this owner has entries."""
        return repeatable("credit_buckets", scalars, self.owner)

    @operation
    def total(
        self, buckets: Sequence[str] | None = None, as_of: datetime | None = None
    ) -> Call[int]:
        """The sum of this owner's named buckets, or of all of them."""
        names = [buckets] if isinstance(buckets, str) else buckets
        return repeatable("credit_total", scalar, self.owner, buckets=names, as_of=as_of)

    @operation
    def check(self, amount: int, *, allow_overdraft: bool | None = None) -> Call[CreditResult[int]]:
        """What deducting would answer now, without writing. The result is false for a refusal."""
        return repeatable(
            "check_deduction",
            one(CreditResult),
            self.owner,
            whole("amount", amount),
            self.bucket,
            self._overdraft_for(allow_overdraft),
        )

    @operation
    def statement(
        self, *, after: int | None = None, limit: int = 100, newest_first: bool = False
    ) -> Call[list[StatementLine]]:
        """A page of entries with a running balance. `after` is the previous page's last id."""
        arguments = self.owner, self.bucket, after, limit, newest_first
        return repeatable("credit_statement", many(StatementLine), *arguments)

    @operation
    def grants(self) -> Call[list[Grant]]:
        """Each addition, oldest first, with what is left of it."""
        query = (
            "select * from weir.credit_grants where owner = $1 and bucket = $2 order by entry_id"
        )
        return select(query, many(Grant), owner=self.owner, bucket=self.bucket)

    def _reverse(
        self, function: str, entry_id: int | None, amount: int | None, **optional: Any
    ) -> Call[CreditResult[int]]:
        amount = None if amount is None else whole("amount", amount)
        return self._write(function, one(CreditResult), entry_id, amount, **optional)

    @operation
    def refund(
        self,
        entry_id: int | None,
        amount: int | None = None,
        description: str | None = None,
        **notes: Unpack[Notes],
    ) -> Call[CreditResult[int]]:
        """Gives back part of a deduction or capture, by default all that is left of it.

        The credit keeps the expiry that it had. More than is left raises InvalidArgument.
        """
        return self._reverse("refund_credits", entry_id, amount, description=description, **notes)

    @operation
    def revoke(
        self,
        entry_id: int | None,
        amount: int | None = None,
        description: str | None = None,
        **notes: Unpack[Notes],
    ) -> Call[CreditResult[int]]:
        """Takes back part of an addition, by default all that is left of it.

        It ignores the guard and holds. More than is left raises InvalidArgument.
        """
        return self._reverse("revoke_grant", entry_id, amount, description=description, **notes)

    @operation
    def transfer(
        self,
        to_owner: Key,
        amount: int,
        description: str | None = None,
        **notes: Unpack[GuardedNotes],
    ) -> Call[TransferResult]:
        """Moves credit that does not expire to the same bucket of another owner.

        Raises InsufficientCredits if this owner lacks it.
        """
        return self._write(
            "try_transfer_credits",
            self._decoder(TransferResult),
            to_owner,
            whole("amount", amount),
            description=description,
            bucket=self.bucket,
            **self._guarded(notes),
        )

    @overload
    def hold(
        self: "Credits[Executor]",
        amount: int,
        ttl: Duration | None = ...,
        description: str | None = ...,
        **notes: Unpack[GuardedNotes],
    ) -> Hold[Executor]: ...
    @overload
    def hold(
        self: "Credits[AsyncExecutor]",
        amount: int,
        ttl: Duration | None = ...,
        description: str | None = ...,
        **notes: Unpack[GuardedNotes],
    ) -> PendingHold: ...
    def hold(
        self,
        amount: int,
        ttl: Duration | None = None,
        description: str | None = None,
        **notes: Unpack[GuardedNotes],
    ) -> Any:
        """Sets credit aside for `ttl`, by default 15 minutes, or raises InsufficientCredits.

        Use the result in `with`, or on `AsyncWeir` in `async with`, which keeps the hold alive and
        then captures `hold.used`. An idempotency key gives the same hold again, and only one block
        may ever run under it.
        """
        guarded = self._guarded(notes)

        def as_hold(rows: Rows) -> Hold[Any]:
            placed = self._decoder(HoldResult)(rows)
            return Hold(
                self._executor,
                placed,
                owner=self.owner,
                bucket=self.bucket,
                ttl=ttl,
                allow_overdraft=guarded["allow_overdraft"],
            )

        placing = self._write(
            "try_hold_credits",
            as_hold,
            whole("amount", amount),
            ttl=ttl,
            description=description,
            bucket=self.bucket,
            **guarded,
        )
        if isinstance(self._executor, AsyncExecutor):
            return PendingHold(self._executor, placing)
        return self._executor.run(placing)

    @operation
    def capture(
        self, hold_id: int, amount: int | None = None, *, allow_overdraft: bool | None = None
    ) -> Call[CreditResult[int]]:
        """Settles a hold: deducts the amount, by default all that was held, and frees the rest.

        An excess, or any amount once the hold has lapsed, may raise InsufficientCredits and leave
        the hold as it was. Another amount for a settled hold raises InvalidArgument.
        """
        return repeatable(
            "try_capture_hold",
            self._decoder(CreditResult),
            self.owner,
            hold_id,
            None if amount is None else whole("amount", amount),
            self._overdraft_for(allow_overdraft),
        )

    @operation
    def release(self, hold_id: int) -> Call[CreditResult[int]]:
        """Frees all of a hold. Raises InvalidArgument if it was captured."""
        return repeatable("release_hold", one(CreditResult), self.owner, hold_id)

    @operation
    def extend(self, hold_id: int, ttl: Duration) -> Call[datetime]:
        """Keeps a hold for at least this long from now, and returns when it will lapse.

        Raises InvalidArgument if it is settled or has lapsed.
        """
        return repeatable("extend_hold", instant, self.owner, hold_id, ttl)
