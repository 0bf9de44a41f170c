"""A view decorator that admits each request, and settles it when its response ends.

Async views use the sync client too. Under WSGI their event loop ends before the response streams,
and would take the ticket's renewals with it.
"""

import asyncio
import inspect
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial, wraps
from typing import Any, TypeVar, cast

from asgiref.sync import async_to_sync, iscoroutinefunction, sync_to_async
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.core.signals import got_request_exception, request_finished
from django.db import DEFAULT_DB_ALIAS, InterfaceError, OperationalError, connections
from django.dispatch import receiver
from django.http import HttpRequest, HttpResponse

from pgweir.calls.values import wrong_type
from pgweir.client import Weir
from pgweir.compat.django import call_on_close
from pgweir.contrib.django.connection import get_weir
from pgweir.contrib.django.sources import DjangoSource
from pgweir.contrib.web.answers import Refusal, refusal_for
from pgweir.contrib.web.bills import BILLS, Bill, RequestTicket, checked_name, ticket_among
from pgweir.contrib.web.demands import Demand, admit, unmetered
from pgweir.contrib.web.outages import WhenUnavailable, checked_policy, is_outage
from pgweir.errors import Unavailable

__all__ = ["Demand", "Refusal", "metered", "ticket_of"]

View = TypeVar("View", bound=Callable[..., Any])
_DEFAULT_SOURCE = DjangoSource(DEFAULT_DB_ALIAS)


def ticket_of(request: HttpRequest, name: str | None = None) -> RequestTicket:
    """The ticket of a request to a `metered` view.

    Of several, it is that of the layer with this `name`, or else the one that has credits. Raises
    InvalidArgument if that leaves none, or more than one.
    """
    return ticket_among(_bills_of(request), name)


def metered(
    demand: Callable[..., Any],
    *,
    weir: Weir | None = None,
    name: str | None = None,
    when_unavailable: WhenUnavailable = "refuse",
    on_refusal: Callable[[HttpRequest, Refusal], Any] | None = None,
) -> Callable[[View], View]:
    """Makes a sync or async view answer 402 or 429 unless it is admitted, and bills it if it is.

    Args:
        demand: Takes the view's arguments and gives a `Demand`, or None to leave the request
            unmetered. It may be sync or async, whichever the view is.
        weir: The client that admits and settles; by default `get_weir()`.
        name: What `ticket_of` knows this layer's ticket by, where there are several.
        when_unavailable: While the database cannot be reached, "refuse" answers 503, and "serve"
            lets requests through, to be billed when it is back.
        on_refusal: Takes `(request, refusal)` and gives a response, or None for the default one.
            It may be async.
    """
    name, policy = checked_name(name), checked_policy(when_unavailable)
    if weir is not None and not isinstance(weir, Weir):
        raise wrong_type("weir", "a Weir, also for an async view", weir)
    if on_refusal is not None and not callable(on_refusal):
        raise wrong_type("on_refusal", "a function", on_refusal)
    source = weir._core.pool.source if weir else _DEFAULT_SOURCE

    def begin(request: HttpRequest, /, *args: Any, **kwargs: Any) -> Any:
        """Gives a bill, the response to a refusal, or None if the request is not metered."""
        if (asked := _sync(demand)(request, *args, **kwargs)) is None:
            return None
        client = weir or get_weir()
        try:
            is_away = policy == "serve" and is_outage(None, source)
            ticket = unmetered(client, asked).__enter__() if is_away else _enter(client, asked)
        except Exception as error:
            refusal = refusal_for(error, asked)
            if policy != "serve" or not is_outage(error, source):
                return _refuse(request, refusal, on_refusal)
            ticket = unmetered(client, asked).__enter__()
        bill = _ViewBill(client, asked, ticket, name)
        bill.join(_bills_of(request))
        return bill

    def decorate(view: View) -> View:
        def sync_view(request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
            bill, response = begin(request, *args, **kwargs), None
            if not isinstance(bill, _ViewBill):
                return view(request, *args, **kwargs) if bill is None else bill
            try:
                return (response := view(request, *args, **kwargs))
            finally:
                bill.after_view(response)

        async def async_view(request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
            async def respond() -> Any:
                result = view(request, *args, **kwargs)
                return await result if inspect.isawaitable(result) else result

            bill, response = await sync_to_async(begin)(request, *args, **kwargs), None
            if not isinstance(bill, _ViewBill):
                return await respond() if bill is None else bill
            try:
                return (response := await respond())
            finally:
                await sync_to_async(bill.after_view)(response)

        return cast(View, wraps(view)(async_view if _is_async(view) else sync_view))

    return decorate


def _bills_of(request: HttpRequest) -> list[Bill]:
    """Under ASGI the list is the scope's, so that middleware out there shares it."""
    bills: list[Bill] = request.META.setdefault(BILLS, getattr(request, "scope", {}).get(BILLS, []))
    return bills


def _is_async(view: Callable[..., Any]) -> bool:
    """The `dispatch` of an async class is a plain method, which returns a coroutine."""
    if getattr(view, "__name__", None) != "dispatch" or iscoroutinefunction(view):
        return iscoroutinefunction(view)
    # method_decorator gives its decorators a partial of the bound method.
    method = inspect.unwrap(view, stop=lambda wrapper: isinstance(wrapper, partial))
    instance = getattr(getattr(method, "func", method), "__self__", None)
    return bool(getattr(instance, "view_is_async", False))


def _sync(function: Callable[..., Any]) -> Callable[..., Any]:
    return async_to_sync(function) if iscoroutinefunction(function) else function


def _enter(client: object, demand: Demand) -> RequestTicket:
    try:
        ticket: RequestTicket = admit(client, demand).__enter__()
    except (InterfaceError, OperationalError) as error:
        raise Unavailable(f"Django could not reach the database: {error}") from error
    return ticket


def _refuse(request: HttpRequest, refusal: Refusal, on_refusal: Callable[..., Any] | None) -> Any:
    for outer in _bills_of(request):
        outer.give_back()
    if on_refusal and (response := _sync(on_refusal)(request, refusal)) is not None:
        return response
    headers, body = refusal.as_problem()
    return HttpResponse(body, status=refusal.status, headers=headers)


class _ViewBill(Bill):
    """Finds the moment at which Django has done a view's work."""

    def __init__(self, weir: Any, demand: Demand, ticket: RequestTicket, name: str | None) -> None:
        super().__init__(weir, demand, ticket, name)
        self._among = _unsettled.bills
        self._among.add(self)
        self._streaming: asyncio.Task[Any] | None = None

    def after_view(self, response: Any) -> None:
        """Settles now, or arranges to. `response` is None if the view raised."""
        if not hasattr(response, "status_code"):  # Django will say what is wrong with it.
            self.fail()
            self._settle_when_committed()
            return
        for name, value in self.headers(response.get).items():
            response[name] = value
        if response.status_code >= 500:
            self.fail()
        if self.must_free_key:
            self.settle()
        elif response.streaming:
            then_settle = self._then_settle_async if response.is_async else self._then_settle
            response.streaming_content = then_settle(response.streaming_content)
            # This runs after the view's generator is closed, and even if it was never started.
            call_on_close(response, self.settle)
        elif not getattr(response, "is_rendered", True):
            self.is_over = True
            response.add_post_render_callback(lambda _: self._settle_when_committed())
        else:
            self._settle_when_committed()

    def settle(self) -> None:
        self._among.discard(self)
        super().settle()

    def leave_to_keeper(self) -> None:
        """Django leaves a cancelled request's stream running, which would bill what nobody gets."""
        if self._streaming and not self.is_over:
            self._streaming.cancel()
        super().leave_to_keeper()

    def _settle_when_committed(self) -> None:
        self.is_over = True
        # `request_finished` comes after the response, too late for a key that a retry will need.
        if self.must_free_key or not _in_atomic_request():
            self.settle()

    # Settled only when it is closed, a stream's slot could refuse the same client's next request.
    def _then_settle(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        try:
            yield from chunks
        except Exception:
            self.fail()
            self.settle()
            raise
        self.settle()

    async def _then_settle_async(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        self._streaming = asyncio.current_task()
        try:
            async for chunk in chunks:
                yield chunk
        except Exception:
            self.fail()
            await sync_to_async(self.settle)()
            raise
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
        self.bills: set[_ViewBill] = set()


_unsettled = _Unsettled()


@receiver(got_request_exception)
def _settle_the_failed(request: HttpRequest | None = None, **_: Any) -> None:
    """A template, a commit or a middleware can fail a request whose view has returned."""
    for bill in _bills_of(request) if request else ():
        if isinstance(bill, _ViewBill):
            bill.fail()
            bill.settle()


@receiver(request_finished)
def _settle_the_rest(sender: type | None, **_: Any) -> None:
    """Django never closes a response that a hang-up overtook, or that middleware replaced."""
    # A test client shares its thread among requests, so an open stream may be another one's.
    is_server = isinstance(sender, type) and issubclass(sender, ASGIHandler | WSGIHandler)
    for bill in list(_unsettled.bills):
        if is_server or bill.is_over:
            bill.settle()
