"""A bucket's balance and entries, and the writes that change them."""

from datetime import datetime
from typing import Any, Unpack

from pgweir.calls.call import Call
from pgweir.calls.group import E, operation
from pgweir.calls.keys import Key
from pgweir.credits.results import CreditResult, Grant, N, StatementLine, TransferResult
from pgweir.credits.scope import GuardedNotes, Notes, Scope, Spender, SpendNotes
from pgweir.denials import with_denials

_STATEMENT = "select * from weir.credit_statement($1, $2, $3, $4, $5)"
_GRANTS = "select * from weir.list_grants($1, $2) order by entry_id"


class Ledger(Scope[E, N]):
    """The calls that read and write a bucket's entries."""

    @operation
    def balance(self, as_of: datetime | None = None) -> Call[N]:
        """The balance now, or at the aware time `as_of`; 0 for an unknown owner."""
        return self._repeatable("credit_balance", self._value, self.bucket, as_of=as_of)

    @operation
    def available(self) -> Call[N]:
        """The balance less open holds."""
        return self._repeatable("credit_available", self._value, self.bucket)

    @operation
    def check(
        self, amount: N, *, allow_overdraft: bool | None = None, spender: Spender | None = None
    ) -> Call[CreditResult[N]]:
        """What deducting would answer now, without writing. The result is false for a refusal."""
        return self._repeatable(
            "check_deduction",
            lambda rows: with_denials(CreditResult, self._value(rows)),
            self._units.amount("amount", amount),
            self.bucket,
            self._overdraft_for(allow_overdraft),
            spender=spender,
        )

    @operation
    def statement(
        self, *, after: int | None = None, limit: int = 100, newest_first: bool = False
    ) -> Call[list[StatementLine[N]]]:
        """A page of entries with a running balance. `after` is the previous page's last id."""
        page = {"after_entry_id": after, "max_entries": limit, "newest_first": newest_first}
        return self._select(_STATEMENT, self._each(StatementLine), **page)

    @operation
    def grants(self) -> Call[list[Grant[N]]]:
        """Each addition, oldest first, with what is left of it."""
        return self._select(_GRANTS, self._each(Grant))

    def _change(
        self, function: str, amount: N, description: str | None, **optional: Any
    ) -> Call[CreditResult[N]]:
        return self._call(
            function,
            self._accepted(CreditResult),
            self._units.amount("amount", amount),
            description=description,
            bucket=self.bucket,
            **optional,
        )

    @operation
    def add(
        self,
        amount: N,
        description: str | None = None,
        *,
        expires_at: datetime | None = None,
        priority: int | None = None,
        starts_at: datetime | None = None,
        category: str | None = None,
        **notes: Unpack[Notes],
    ) -> Call[CreditResult[N]]:
        """Adds a positive amount, from `starts_at` if that is to come, and until `expires_at`.

        Credit of a lower `priority`, from 0 to 100 and by default 50, is spent first. `category`
        names it in the roll-forward.
        """
        terms = {"expires_at": expires_at, "priority": priority, "starts_at": starts_at}
        return self._change("add_credits", amount, description, category=category, **terms, **notes)

    @operation
    def deduct(
        self, amount: N, description: str | None = None, **notes: Unpack[SpendNotes]
    ) -> Call[CreditResult[N]]:
        """Deducts a positive amount, by the credit's priority and then its expiry.

        Raises BudgetExceeded if a budget has no room for it, or else InsufficientCredits if it
        would leave the bucket below its minimum.
        """
        return self._change("try_deduct_credits", amount, description, **self._guarded(notes))

    @operation
    def modify(
        self, amount: N, description: str | None = None, **notes: Unpack[SpendNotes]
    ) -> Call[CreditResult[N]]:
        """Applies a signed, non-zero amount. A negative one is refused as `deduct` is."""
        return self._change("try_modify_credits", amount, description, **self._guarded(notes))

    @operation
    def set(
        self, balance: N, description: str | None = None, **notes: Unpack[GuardedNotes]
    ) -> Call[CreditResult[N]]:
        """Appends the difference to this balance, if any, worked out under the lock.

        A negative difference meets the guard, and may raise InsufficientCredits.
        """
        return self._change("try_set_credits", balance, description, **self._guarded(notes))

    def _reverse(
        self, function: str, entry_id: int | None, amount: N | None, **optional: Any
    ) -> Call[CreditResult[N]]:
        arguments = self._units.id("entry_id", entry_id), self._units.amount("amount", amount)
        return self._call(function, self._accepted(CreditResult), *arguments, **optional)

    @operation
    def refund(
        self,
        entry_id: int | None,
        amount: N | None = None,
        description: str | None = None,
        **notes: Unpack[Notes],
    ) -> Call[CreditResult[N]]:
        """Gives back part of a deduction or capture, by default all that is left of it.

        The credit keeps the expiry that it had. More than is left raises InvalidArgument.
        """
        return self._reverse("refund_credits", entry_id, amount, description=description, **notes)

    @operation
    def revoke(
        self,
        entry_id: int | None,
        amount: N | None = None,
        description: str | None = None,
        *,
        into_debt: bool = False,
        **notes: Unpack[Notes],
    ) -> Call[CreditResult[N]]:
        """Takes back part of an addition, by default all that is left of it.

        It ignores the guard and holds. With `into_debt` it also takes what was spent of it, as for
        a chargeback. More than it can take raises InvalidArgument.
        """
        options = {"description": description, "into_debt": into_debt}
        return self._reverse("revoke_grant", entry_id, amount, **options, **notes)

    @operation
    def transfer(
        self,
        to_owner: Key,
        amount: N,
        description: str | None = None,
        **notes: Unpack[SpendNotes],
    ) -> Call[TransferResult[N]]:
        """Moves credit that does not expire to the same bucket of another owner.

        Raises InsufficientCredits if this owner lacks it. Budgets count it as spending.
        """
        return self._call(
            "try_transfer_credits",
            self._accepted(TransferResult),
            to_owner,
            self._units.amount("amount", amount),
            description=description,
            bucket=self.bucket,
            **self._guarded(notes),
        )
