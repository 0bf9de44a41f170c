"""ASGI middleware that admits each request, and settles it when its response ends."""

import inspect
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from contextlib import AsyncExitStack
from typing import Any

from pgweir.calls.values import wrong_type
from pgweir.client import AsyncWeir
from pgweir.contrib import web
from pgweir.contrib.web import Demand, Refusal, RequestTicket, WhenUnavailable

__all__ = ["AdmissionMiddleware", "Demand", "ticket_of"]

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]


def ticket_of(scope: Mapping[str, Any]) -> RequestTicket:
    """The ticket of a scope, or of a Starlette request. Raises InvalidArgument if it has none."""
    return web.ticket_in(scope)


class AdmissionMiddleware:
    """Answers 402 or 429 to an HTTP request that is not admitted, and bills one that is.

    Args:
        app: The application, which adds to `ticket_of(scope).used` as it works.
        weir: The client that admits and settles.
        demand: Takes `(scope, receive)` and gives a `Demand`, or None to leave the request
            unmetered. It may be async, and may read the body: the application still gets it.
        when_unavailable: While the database is away, "refuse" answers 503, and "serve" lets
            requests through unbilled.
    """

    def __init__(
        self,
        app: App,
        *,
        weir: AsyncWeir,
        demand: Callable[[Scope, Receive], Awaitable[Demand | None] | Demand | None],
        when_unavailable: WhenUnavailable = "refuse",
    ) -> None:
        if not isinstance(weir, AsyncWeir):
            raise wrong_type("weir", "an AsyncWeir", weir)
        self._app, self._weir, self._demand = app, weir, demand
        self._policy = web.checked_policy(when_unavailable)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        inbox = _Inbox(receive)
        asked = self._demand(scope, inbox.peek)
        demand = await asked if inspect.isawaitable(asked) else asked
        if demand is None:
            return await self._app(scope, inbox.receive, send)
        block = AsyncExitStack()
        try:
            outcome = await block.enter_async_context(web.admit(self._weir, demand))
        except Exception as error:
            outcome = web.answer_to(error, demand, self._policy)
        if isinstance(outcome, Refusal):
            return await _refuse(outcome, send)
        scope[web.TICKET] = outcome
        response = _MeteredResponse(send, demand, outcome, block)
        try:
            return await self._app(scope, inbox.receive, response.send)
        finally:
            await response.settle()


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
    """Adds the headers to a response, and settles its ticket once."""

    def __init__(
        self, send: Send, demand: Demand, ticket: RequestTicket, block: AsyncExitStack
    ) -> None:
        self._send, self._demand, self._ticket, self._block = send, demand, ticket, block
        self._billed: Any = None

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            added = _encoded(web.rate_headers(self._demand, self._ticket.limits))
            message = {**message, "headers": [*message.get("headers", ()), *added]}
        elif message["type"] == "http.response.body" and not message.get("more_body"):
            # Settled any later, this request's slot could refuse the same client's next request.
            await self.settle()
        await self._send(message)

    async def settle(self) -> None:
        if self._billed is None:
            self._billed = self._ticket.used
            with web.settling(self._demand, self._ticket):
                await self._block.aclose()
        elif late := self._ticket.used - self._billed:
            web.logger.error("%s was used after the response ended, and is not billed", late)


async def _refuse(refusal: Refusal, send: Send) -> None:
    headers = _encoded(refusal.headers)
    await send({"type": "http.response.start", "status": refusal.status, "headers": headers})
    await send({"type": "http.response.body", "body": refusal.body})


def _encoded(headers: dict[str, str]) -> list[tuple[bytes, bytes]]:
    return [(name.lower().encode(), value.encode()) for name, value in headers.items()]
