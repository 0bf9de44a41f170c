"""The admission methods of a client."""

import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from functools import partial
from typing import Any, TypedDict, TypeVar, Unpack, overload

from pgweir.admission.lost_usage import read_usage
from pgweir.admission.results import (
    Admission,
    Settlement,
    TicketTerm,
    admission_of,
    exact_row,
    refusal_of,
    settlement_of,
)
from pgweir.admission.tickets import Ticket, keys_of
from pgweir.admission.unanswered import Unanswered
from pgweir.admission.unmetered import Unmetered
from pgweir.blocks.block import Pending
from pgweir.calls.arguments import converted
from pgweir.calls.call import Call, Rows, call, one, repeatable, scalar, side_call
from pgweir.calls.executor import AsyncExecutor, Executor
from pgweir.calls.group import CallGroup, E, operation
from pgweir.calls.keys import Key, key_text
from pgweir.calls.values import Duration, known_keywords, unfit, whole, wrong_type
from pgweir.credits.bucket import Credits
from pgweir.credits.money import Money
from pgweir.credits.scope import Spender, path_of
from pgweir.limits.calls import rate_item
from pgweir.limits.rates import RateLimit

T = TypeVar("T")


class Needs(TypedDict, total=False):
    """What a request needs besides its credits."""

    spender: Spender | None
    """The path whose budgets the credits count towards."""
    rates: Iterable[RateLimit[Any] | tuple[RateLimit[Any], int]]
    """Rate limits, each paired with its cost if that is not 1."""
    leases: Mapping[Any, int]
    """The keys to take a slot of, each with the number of slots that it has."""
    costs: Mapping[str, int]
    """The costs of the rates of the owner's plan, by name. One that is left out costs 1."""


class TicketOptions(Needs, total=False):
    """The keywords of `admit` and `try_admit`."""

    ttl: Duration | None
    """How long the ticket outlives a crashed process; 15 minutes by default."""
    idempotency_key: Key | None
    """Makes a repeat return the first ticket, and lets a lost connection be retried."""
    description: str | None
    """For the ledger entry."""
    metadata: Mapping[str, Any] | None
    """For the ledger entry."""


class AdmissionCalls(CallGroup[E]):
    """Admission. Like rate limits and leases, each write commits by itself."""

    @overload
    def admit(
        self: "AdmissionCalls[Executor]",
        credits: Credits[Any] | None = None,
        amount: int | None = None,
        **options: Unpack[TicketOptions],
    ) -> Ticket[Executor, int]: ...
    @overload
    def admit(
        self: "AdmissionCalls[Executor]",
        credits: Money[Any],
        amount: Decimal | int | None = None,
        **options: Unpack[TicketOptions],
    ) -> Ticket[Executor, Decimal]: ...
    @overload
    def admit(
        self: "AdmissionCalls[AsyncExecutor]",
        credits: Credits[Any] | None = None,
        amount: int | None = None,
        **options: Unpack[TicketOptions],
    ) -> Pending[Ticket[AsyncExecutor, int]]: ...
    @overload
    def admit(
        self: "AdmissionCalls[AsyncExecutor]",
        credits: Money[Any],
        amount: Decimal | int | None = None,
        **options: Unpack[TicketOptions],
    ) -> Pending[Ticket[AsyncExecutor, Decimal]]: ...
    def admit(
        self,
        credits: Credits[Any] | Money[Any] | None = None,
        amount: Decimal | int | None = None,
        **options: Unpack[TicketOptions],
    ) -> Any:
        """Holds `amount` of `credits`, spends from `rates` and takes a slot of each of `leases`.

        It takes all of them, or raises AdmissionDenied and takes none. `amount` is by default the
        least that the bucket counts. Use the result in `with`, or `async with`, which keeps the
        ticket alive and settles it however the block ends.
        """
        known_keywords(options, TicketOptions.__annotations__)
        request, asked_at = _request(credits, amount, options), time.monotonic()
        ttl, key = options.get("ttl"), options.get("idempotency_key")
        notes = _notes(options)

        def decode(rows: Rows) -> Ticket[Any, Any]:
            row = exact_row(rows)
            if not row["ok"]:
                raise refusal_of(row)
            return Ticket(self._executor, row, request, ttl, notes, asked_at)

        admitting = _admitting(decode, request, _holder(), ttl=ttl, idempotency_key=key, **notes)
        if isinstance(self._executor, AsyncExecutor):
            return Pending(self._executor, admitting, "ticket")
        return self._executor.run(admitting)

    @operation
    def try_admit(
        self,
        credits: Credits[Any] | Money[Any] | None = None,
        amount: Decimal | int | None = None,
        **options: Unpack[TicketOptions],
    ) -> Call[Admission]:
        """As `admit`, but a refusal is a false result, and the ticket is yours to settle.

        A transaction that is retried admits again, unless the call has an `idempotency_key`.
        """
        known_keywords(options, TicketOptions.__annotations__)
        terms = {
            name: value for name, value in options.items() if name not in Needs.__annotations__
        }
        # With a key, the caller gets a lost ticket by repeating the call.
        holder = _holder() if terms.get("idempotency_key") is None else None
        return _admitting(_admission, _request(credits, amount, options), holder, **terms)

    @operation
    def check_admission(
        self,
        credits: Credits[Any] | Money[Any] | None = None,
        amount: Decimal | int | None = None,
        **needs: Unpack[Needs],
    ) -> Call[Admission]:
        """Whether the request would be admitted now, and if not, why. Takes nothing."""
        known_keywords(needs, Needs.__annotations__)
        return repeatable("check_admission", _admission, _request(credits, amount, needs))

    @operation
    def settle_admission(
        self,
        ticket: str,
        credits: Decimal | int | None = None,
        costs: Mapping[Any, int] | None = None,
        *,
        description: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Call[Settlement]:
        """Charges `credits`, corrects the rates by key or name to `costs`, and frees the slots.

        What is left out is as last reported, or else as reserved. The result is false if part of an
        overrun is `unpaid`, and `pending` if the database will charge it once the owner is free.
        Raises InvalidArgument if the ticket is unknown, or was settled in another way.
        """
        arguments = ticket, credits, None if costs is None else _by_key("costs", costs)
        notes = {"description": description, "metadata": metadata}
        return side_call(repeatable("settle_admission", _settlement, *arguments, **notes))

    @operation
    def report_usage(
        self,
        ticket: str,
        credits: Decimal | int | None = None,
        costs: Mapping[Any, int] | None = None,
        *,
        description: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        final: bool = False,
    ) -> Call[Settlement]:
        """Stores all that the work has used so far, which is charged if the ticket lapses.

        It waits for no owner, rate or lease. With `final` it settles, or raises an earlier charge.
        """
        arguments = ticket, credits, None if costs is None else _by_key("costs", costs)
        options = {"description": description, "metadata": metadata, "final": final}
        return side_call(repeatable("report_usage", _settlement, *arguments, **options))

    @operation
    def record_lost_usage(self, usage: str | Mapping[str, Any]) -> Call[Settlement]:
        """Settles what a block logged when it could not reach the server. Needs the manage level.

        Pass the message, the JSON at its end, or the log record's `usage`, as it stands. Nothing
        is charged twice, whatever had arrived after all.
        """
        notes = read_usage(usage)
        required = [notes.pop(name) for name in ("owner", "used", "idempotency_key")]
        return repeatable("record_lost_usage", _settlement, *required, **notes)

    @operation
    def free_idempotency_key(self, ticket: str) -> Call[bool]:
        """Lets the key admit another try, if its ticket was settled for no credit."""
        return side_call(repeatable("free_idempotency_key", scalar, ticket))

    def _unmetered(
        self, credits: Credits[Any] | Money[Any] | None, **options: Unpack[TicketOptions]
    ) -> Unmetered[E]:
        """A block in place of `admit`'s, for work that is served without asking the server."""
        return Unmetered(self._executor, _request(credits, None, options), _notes(options))

    @operation
    def extend_admission(self, ticket: str, ttl: Duration | None = None) -> Call[TicketTerm]:
        """Keeps an open ticket for at least `ttl` from now, or raises InvalidArgument."""
        return side_call(repeatable("extend_admission", one(TicketTerm), ticket, ttl=ttl))


def _holder() -> str:
    """Tells one call, sent again or abandoned after a lost connection, from another caller's."""
    return secrets.token_hex(12)


def _admitting(
    decode: Callable[[Rows], T], request: dict[str, Any], holder: str | None, **terms: Any
) -> Call[T]:
    admitting = side_call(call("try_admit", decode, request, holder=holder, **terms))
    admitting.keys = keys_of(request)
    if holder:
        admitting.if_lost = partial(Unanswered, request, holder, terms.get("idempotency_key"))
    return admitting


def _notes(options: TicketOptions) -> dict[str, Any]:
    return {name: converted(name, options.get(name)) for name in ("description", "metadata")}


def _admission(rows: Rows) -> Admission:
    return admission_of(exact_row(rows))


def _settlement(rows: Rows) -> Settlement:
    return settlement_of(exact_row(rows))


def _request(
    credits: Credits[Any] | Money[Any] | None, amount: Decimal | int | None, needs: Needs
) -> dict[str, Any]:
    rates = needs.get("rates", ())
    if not isinstance(rates, Iterable):
        raise wrong_type("rates", "a list of rate limits", rates)
    leases = _by_key("leases", needs.get("leases", {}))
    costs = _by_key("costs", needs.get("costs", {}))
    return ({"costs": costs} if costs else {}) | {
        "credits": _credit_item(credits, amount, needs.get("spender")),
        "rates": [rate_item(rate) for rate in rates],
        "leases": [{"key": key, "slots": slots} for key, slots in leases.items()],
    }


def _credit_item(
    credits: Credits[Any] | Money[Any] | None,
    amount: Decimal | int | None,
    spender: Spender | None,
) -> dict[str, object] | None:
    if credits is None:
        if amount or spender:
            raise unfit("credits", "must be given with an amount or a spender")
        return None
    if not isinstance(credits, Credits | Money):
        raise wrong_type("credits", "the result of weir.credits() or weir.money()", credits)
    if credits._overdraft is not None:
        raise unfit("credits", "cannot come from allow_overdraft(); admission follows the settings")
    currency = credits.currency if isinstance(credits, Money) else None
    return {
        "owner": credits.owner,
        "bucket": credits.bucket,
        "amount": converted("amount", amount, None if currency else whole),
        "currency": currency,
        "spender": path_of(spender),
    }


def _by_key(name: str, numbers: Mapping[Any, int]) -> dict[str, int]:
    if not isinstance(numbers, Mapping):
        raise wrong_type(name, "a mapping of keys to ints", numbers)
    return {key_text(name, key): whole(name, number) for key, number in numbers.items()}
