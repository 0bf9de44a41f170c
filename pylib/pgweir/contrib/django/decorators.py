"""A view decorator that admits each request, and settles it when its response ends.

Async views use the sync client too. Under WSGI their event loop ends before the response streams,
and would take the ticket's renewals with it.
"""

import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack
from functools import wraps
from typing import Any, TypeVar, cast

from asgiref.sync import async_to_sync, iscoroutinefunction, sync_to_async
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.core.signals import request_finished
from django.db import InterfaceError, OperationalError, connections
from django.dispatch import receiver
from django.http import HttpRequest, HttpResponse

from pgweir.calls.values import wrong_type
from pgweir.client import Weir
from pgweir.compat.django import call_on_close
from pgweir.contrib import web
from pgweir.contrib.django.connection import get_weir
from pgweir.contrib.web import Demand, Refusal, RequestTicket, WhenUnavailable
from pgweir.errors import Unavailable

__all__ = ["Demand", "metered", "ticket_of"]

View = TypeVar("View", bound=Callable[..., Any])


def ticket_of(request: HttpRequest) -> RequestTicket:
    """The ticket of a request to a `metered` view. Raises InvalidArgument if it has none."""
    return web.ticket_in(request.META)


def metered(
    demand: Callable[..., Any],
    *,
    weir: Weir | None = None,
    when_unavailable: WhenUnavailable = "refuse",
) -> Callable[[View], View]:
    """Makes a sync or async view answer 402 or 429 unless it is admitted, and bills it if it is.

    Args:
        demand: Takes the view's arguments and gives a `Demand`, or None to leave the request
            unmetered. It may be sync or async, whichever the view is.
        weir: The client that admits and settles; by default `get_weir()`.
        when_unavailable: While the database is away, "refuse" answers 503, and "serve" lets
            requests through unbilled.
    """
    policy = web.checked_policy(when_unavailable)
    if weir is not None and not isinstance(weir, Weir):
        raise wrong_type("weir", "a Weir, also for an async view", weir)

    def begin(request: HttpRequest, *args: Any, **kwargs: Any) -> "_Bill | HttpResponse | None":
        ask = async_to_sync(demand) if iscoroutinefunction(demand) else demand
        if (asked := ask(request, *args, **kwargs)) is None:
            return None
        block = ExitStack()
        try:
            outcome = _enter(block, weir, asked)
        except Exception as error:
            outcome = web.answer_to(error, asked, policy)
        if isinstance(outcome, Refusal):
            return HttpResponse(outcome.body, status=outcome.status, headers=outcome.headers)
        request.META[web.TICKET] = outcome
        return _Bill(asked, outcome, block)

    def decorate(view: View) -> View:
        def sync_view(request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
            bill, response = begin(request, *args, **kwargs), None
            if not isinstance(bill, _Bill):
                return view(request, *args, **kwargs) if bill is None else bill
            try:
                return (response := view(request, *args, **kwargs))
            finally:
                bill.after_view(response)

        async def async_view(request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
            bill, response = await sync_to_async(begin)(request, *args, **kwargs), None
            if not isinstance(bill, _Bill):
                return await view(request, *args, **kwargs) if bill is None else bill
            try:
                return (response := await view(request, *args, **kwargs))
            finally:
                await sync_to_async(bill.after_view)(response)

        return cast(View, wraps(view)(async_view if iscoroutinefunction(view) else sync_view))

    return decorate


def _enter(block: ExitStack, weir: Weir | None, demand: Demand) -> RequestTicket | Refusal:
    try:
        ticket: RequestTicket = block.enter_context(web.admit(weir or get_weir(), demand))
    except (InterfaceError, OperationalError) as error:
        raise Unavailable(f"Django could not reach the database: {error}") from error
    return ticket


class _Bill:
    """An admitted request, until it is settled."""

    def __init__(self, demand: Demand, ticket: RequestTicket, block: ExitStack) -> None:
        self._demand, self._ticket, self._block = demand, ticket, block
        self.is_due = False
        self._among = _unsettled.bills
        self._among.append(self)

    def after_view(self, response: Any) -> None:
        """Settles now, or arranges to. `response` is None if the view raised."""
        if response is not None:
            for name, value in web.rate_headers(self._demand, self._ticket.limits).items():
                response[name] = value
        if response is not None and response.streaming:
            then_settle = self._then_settle_async if response.is_async else self._then_settle
            response.streaming_content = then_settle(response.streaming_content)
            # This runs after the view's generator is closed, and even if it was never started.
            call_on_close(response, self.settle)
        elif _in_atomic_request():
            self.is_due = True
        else:
            self.settle()

    def settle(self) -> None:
        if self in self._among:
            self._among.remove(self)
            with web.settling(self._demand, self._ticket):
                self._block.close()

    # Settled only when it is closed, a stream's slot could refuse the same client's next request.
    def _then_settle(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        yield from chunks
        self.settle()

    async def _then_settle_async(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        async for chunk in chunks:
            yield chunk
        await sync_to_async(self.settle)()


def _in_atomic_request() -> bool:
    """Whether Django has yet to commit the view's writes, which a settlement could wait for."""
    return any(
        connection.settings_dict["ATOMIC_REQUESTS"] and connection.in_atomic_block
        for connection in connections.all(initialized_only=True)
    )


class _Unsettled(threading.local):
    """Under WSGI and ASGI alike, a request has one thread to itself for its sync code."""

    def __init__(self) -> None:
        self.bills: list[_Bill] = []


_unsettled = _Unsettled()


@receiver(request_finished)
def _settle_the_rest(sender: type | None, **_: Any) -> None:
    """Django never closes a response that a hang-up overtook, or that middleware replaced."""
    # A test client shares its thread among requests, so an open stream may be another one's.
    is_server = isinstance(sender, type) and issubclass(sender, ASGIHandler | WSGIHandler)
    for bill in list(_unsettled.bills):
        if is_server or bill.is_due:
            bill.settle()
