"""The tickets of one request: one for each middleware or decorator that has admitted it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pgweir.admission.tickets import Ticket
from pgweir.admission.unmetered import Unmetered
from pgweir.calls.values import wrong_type
from pgweir.contrib.web.answers import rate_headers
from pgweir.contrib.web.demands import Demand
from pgweir.errors import InvalidArgument, Refused

RequestTicket = Ticket[Any, Any] | Unmetered[Any]
BILLS = "pgweir.bills"
"""The key of a request's list of bills, in an ASGI scope or in a Django request's META."""

logger = logging.getLogger("pgweir")


class Bill:
    """One layer's ticket. The work is done when it is settled, so that never fails the response."""

    def __init__(self, weir: Any, demand: Demand, ticket: RequestTicket, name: str | None) -> None:
        self.demand, self.ticket, self.name = demand, ticket, name
        self._weir = weir
        self.is_over = False
        """Whether its layer is done with the request, but for what is used late."""
        self._has_failed = self._is_given_back = self._is_key_freed = False
        self._billed: Any = None

    def join(self, bills: list["Bill"]) -> None:
        """Adds it to a request's bills, in place of those of an earlier try at that request."""
        bills[:] = [*(bill for bill in bills if not bill.is_over), self]

    def headers(self, header: Callable[[str], str | None]) -> dict[str, str]:
        """The RateLimit headers, with the items that the response's `header` has already."""
        wait = header("Retry-After") or ""
        retry_after = int(wait) if wait.isdecimal() else None
        own = rate_headers(self.demand, self.ticket.limits, retry_after, self._is_given_back)
        return {name: ", ".join(filter(None, [own[name], header(name)])) for name in own}

    def fail(self) -> None:
        """Notes that the client did not get what it asked for, and may ask again."""
        self._has_failed = True

    def give_back(self) -> None:
        """Notes that an inner layer refused. A refused request takes nothing from any layer."""
        if not self.is_over and not self.ticket.used:
            self._has_failed = self._is_given_back = True
            for limit in self.ticket.limits:
                self.ticket.set_cost(limit.key, 0)

    @property
    def must_free_key(self) -> bool:
        """Whether a retry would be taken for a duplicate, though this try has cost nothing."""
        has_key = self.demand.idempotency_key is not None and not self._is_key_freed
        return has_key and self._has_failed and not self.ticket.used

    def settle(self) -> None:
        """Ends the ticket of a sync client, or sends what has been used since it ended."""
        if self._take_turn():
            with self._logging("settle"):
                self.ticket._end()
        if ticket := self._take_key():
            with self._logging("free the idempotency key of"):
                self._weir.free_idempotency_key(ticket)

    async def settle_async(self) -> None:
        """The same for an async client."""
        if self._take_turn():
            with self._logging("settle"):
                await self.ticket._end_async()
        if ticket := self._take_key():
            with self._logging("free the idempotency key of"):
                await self._weir.free_idempotency_key(ticket)

    def leave_to_keeper(self) -> None:
        """Ends the ticket without waiting, for a layer that will not get to do so."""
        if self._billed is None and self._take_turn():
            self.ticket._hurry(process_ends=True)
            self.ticket._keeper().keep(self.ticket)

    def _take_turn(self) -> bool:
        billed, self._billed, self.is_over = self._billed, self.ticket.used, True
        return bool(billed != self._billed)

    def _take_key(self) -> str | None:
        if not (self.must_free_key and isinstance(self.ticket, Ticket) and self.ticket.settled):
            return None
        self._is_key_freed = True
        return self.ticket.id

    @contextmanager
    def _logging(self, action: str) -> Iterator[None]:
        owner = self.demand.credits.owner if self.demand.credits is not None else None
        try:
            yield
        except Refused as error:
            unpaid = error.details["unpaid"]
            logger.warning("a request of %r left %s unpaid, in weir.unpaid_usage", owner, unpaid)
        except Exception:
            used = self.ticket.used
            logger.exception("could not %s a request of %r, which used %s", action, owner, used)


def checked_name(name: str | None) -> str | None:
    """Raises InvalidArgument unless it can name a layer."""
    if not isinstance(name, str | None):
        raise wrong_type("name", "a str", name)
    return name


def ticket_among(bills: list[Bill], name: str | None) -> RequestTicket:
    """The ticket of that name, or else the one with credits, or else the only one."""
    if name is None:
        found = [bill for bill in bills if bill.demand.credits is not None] or bills
    else:
        found = [bill for bill in bills if bill.name == name]
    if not found:
        which = "" if name is None else f" named {name!r}"
        raise InvalidArgument(
            f"this request has no ticket{which}: it was not metered, or `demand` returned None",
            {"code": "not_metered"},
        )
    if len(found) > 1:
        names = [bill.name for bill in found]
        raise InvalidArgument(
            f"this request has {len(found)} tickets that could be meant, named {names}; give each "
            "middleware or decorator a `name` of its own, and pass one to ticket_of",
            {"code": "ambiguous_ticket", "names": names},
        )
    return found[0].ticket
