"""ASGI middleware that admits each request, and settles it when its response ends."""

import inspect
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar, cast

from pgweir.calls.cancellation import despite_cancellation
from pgweir.calls.values import flag, wrong_type
from pgweir.client import AsyncWeir
from pgweir.contrib.web.answers import Refusal, refusal_for
from pgweir.contrib.web.bills import BILLS, Bill, RequestTicket, checked_name, ticket_among
from pgweir.contrib.web.demands import Demand, admit, unmetered
from pgweir.contrib.web.outages import WhenUnavailable, checked_policy, is_outage_async
from pgweir.contrib.web.shutdown import App, Message, Receive, Scope, Send, ShutdownMiddleware

__all__ = ["AdmissionMiddleware", "Demand", "Refusal", "ShutdownMiddleware", "ticket_of"]

T = TypeVar("T")
_STARTS = {"http.response.start", "websocket.accept", "websocket.http.response.start"}
_BODIES = {"http.response.body", "websocket.http.response.body"}
_ENDS = {"http.response.pathsend", "websocket.close"}
_INTERNAL_ERROR = 1011  # a WebSocket's 500


def ticket_of(scope: Mapping[str, Any], name: str | None = None) -> RequestTicket:
    """The ticket of a scope, or of a Starlette request or WebSocket.

    Of several, it is that of the layer with this `name`, or else the one that has credits. Raises
    InvalidArgument if that leaves none, or more than one.
    """
    return ticket_among(scope.get(BILLS, []), name)


class AdmissionMiddleware:
    """Answers 402 or 429 to a request that is not admitted, and bills one that is.

    At the lifespan's shutdown it waits until the database has what its requests used.

    Args:
        app: The application, which adds to `ticket_of(scope).used` as it works.
        weir: The client that admits and settles.
        demand: Takes `(scope, receive)` and gives a `Demand`, or None to leave the request
            unmetered. It may be async, and may read the body: the application still gets it.
        name: What `ticket_of` knows this layer's ticket by, where there are several.
        when_unavailable: While the database cannot be reached, "refuse" answers 503, and "serve"
            lets requests through, to be billed when it is back.
        on_refusal: Takes `(scope, refusal)` and gives a response, which is any ASGI application,
            or None for the default one. It may be async.
        websockets: Whether `demand` is called for WebSockets too.
    """

    def __init__(
        self,
        app: App,
        *,
        weir: AsyncWeir,
        demand: Callable[[Scope, Receive], Awaitable[Demand | None] | Demand | None],
        name: str | None = None,
        when_unavailable: WhenUnavailable = "refuse",
        on_refusal: Callable[[Scope, Refusal], Awaitable[App | None] | App | None] | None = None,
        websockets: bool = False,
    ) -> None:
        if not isinstance(weir, AsyncWeir):
            raise wrong_type("weir", "an AsyncWeir", weir)
        if on_refusal is not None and not callable(on_refusal):
            raise wrong_type("on_refusal", "a function", on_refusal)
        self._app, self._weir, self._demand, self._on_refusal = app, weir, demand, on_refusal
        self._name, self._policy = checked_name(name), checked_policy(when_unavailable)
        self._types = {"http", "websocket"} if flag("websockets", websockets) else {"http"}
        self._until_shutdown = ShutdownMiddleware(self._meter, weir=weir)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._until_shutdown(scope, receive, send)

    async def _meter(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] not in self._types:
            return await self._app(scope, receive, send)
        inbox = _Inbox(receive)
        demand: Demand | None = await _result(self._demand(scope, inbox.peek))
        if demand is None:
            return await self._app(scope, inbox.receive, send)
        outcome = await self._admit(demand)
        if isinstance(outcome, Refusal):
            return await self._refuse(outcome, scope, inbox.receive, send)
        bill = Bill(self._weir, demand, outcome, self._name)
        bill.join(scope[BILLS])
        response = _MeteredResponse(send, bill)
        try:
            return await self._app(scope, inbox.receive, response.send)
        except BaseException:
            if not response.is_complete:
                bill.fail()
            raise
        finally:
            await response.settle()

    async def _admit(self, demand: Demand) -> RequestTicket | Refusal:
        may_serve, source = self._policy == "serve", self._weir._core.pool.source
        if not (may_serve and await is_outage_async(None, source)):
            try:
                return cast(RequestTicket, await admit(self._weir, demand).__aenter__())
            except Exception as error:
                refusal = refusal_for(error, demand)
                if not (may_serve and await is_outage_async(error, source)):
                    return refusal
        return cast(RequestTicket, await unmetered(self._weir, demand).__aenter__())

    async def _refuse(self, refusal: Refusal, scope: Scope, receive: Receive, send: Send) -> None:
        for outer in scope[BILLS]:
            outer.give_back()
        if scope["type"] == "websocket":
            if "websocket.http.response" not in (scope.get("extensions") or ()):
                return await send({"type": "websocket.close"})  # The server answers 403.
            send = _before_handshake(send)
        own: App | None = await _result(self._on_refusal and self._on_refusal(scope, refusal))
        if own is not None:
            return await own(scope, receive, send)
        headers, body = refusal.as_problem()
        start = {"status": refusal.status, "headers": _encoded(headers)}
        await send({"type": "http.response.start", **start})
        return await send({"type": "http.response.body", "body": body})


class _Inbox:
    """Keeps the messages that `demand` has read, so that the application gets them too."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._peeked: deque[Message] = deque()

    async def peek(self) -> Message:
        self._peeked.append(message := await self._receive())
        return message

    async def receive(self) -> Message:
        return self._peeked.popleft() if self._peeked else await self._receive()


class _MeteredResponse:
    """Adds the headers to a response, and settles its ticket before the client sees its end."""

    def __init__(self, send: Send, bill: Bill) -> None:
        self._send, self._bill = send, bill
        self.is_complete = False

    async def send(self, message: Message) -> None:
        kind = message["type"]
        if message.get("status", 0) >= 500 or message.get("code") == _INTERNAL_ERROR:
            self._bill.fail()
        if kind in _STARTS:
            message = self._with_headers(message)
            if self._bill.must_free_key:  # A client may retry as soon as it has the status.
                await self.settle()
        elif kind in _ENDS or (kind in _BODIES and not message.get("more_body")):
            # Settled any later, this request's slot could refuse the same client's next request.
            await self.settle()
            self.is_complete = True
        await self._send(message)

    async def settle(self) -> None:
        settling = self._bill.settle_async()
        await (despite_cancellation(settling) if self._bill.must_free_key else settling)

    def _with_headers(self, start: Message) -> Message:
        headers = list(start.get("headers") or ())

        def header(name: str) -> str:
            values = [value for key, value in headers if key.lower() == name.lower().encode()]
            return b", ".join(values).decode("latin-1")

        joined = dict(_encoded(self._bill.headers(header)))
        others = [(key, value) for key, value in headers if key.lower() not in joined]
        return {**start, "headers": [*others, *joined.items()]}


def _before_handshake(send: Send) -> Send:
    """Lets an HTTP response answer a WebSocket."""

    async def translate(message: Message) -> None:
        await send({**message, "type": "websocket." + message["type"].removeprefix("websocket.")})

    return translate


async def _result(value: Awaitable[T] | T) -> T:
    return await value if inspect.isawaitable(value) else value


def _encoded(headers: dict[str, str]) -> list[tuple[bytes, bytes]]:
    return [(name.lower().encode(), value.encode("latin-1")) for name, value in headers.items()]
