"""Holds up an ASGI server's shutdown until the database has what its requests used.

uvicorn cancels the requests that outlast its grace, sends the lifespan's shutdown, and then dies of
the signal. Nothing runs at exit, so the lifespan is the last chance.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any
from weakref import WeakSet

from pgweir.blocks.keeper import Keeper
from pgweir.client import AsyncWeir
from pgweir.contrib.web.bills import BILLS, Bill

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Any, Any, Any], Awaitable[None]]
"""Takes a scope, `receive` and `send`, which each framework types in its own way."""

_CLIENTS = "pgweir.clients"
_REQUEST_SECONDS = 4  # A settlement takes three at most.

logger = logging.getLogger("pgweir")


class ShutdownMiddleware:
    """Settles the requests that pass through it before the server stops.

    `AdmissionMiddleware` does this by itself. Put this one outermost where that gets no lifespan,
    as in a mounted application, and around Django's ASGI application for `metered` views.

    Args:
        app: The application. It needs no lifespan of its own.
        weir: A client whose other blocks should have reported their usage too.
    """

    def __init__(self, app: App, *, weir: AsyncWeir | None = None) -> None:
        self._app, self._clients = app, [weir] if weir else []
        self._running: dict[object, list[Bill]] = {}
        self._keepers: WeakSet[Keeper] = WeakSet()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            return await self._follow(scope, receive, send)
        if _CLIENTS in scope:  # An outer layer has the same requests, and is the last to stop.
            scope[_CLIENTS] += self._clients
            return await self._app(scope, receive, send)
        clients = list(self._clients)
        lifespan = _Lifespan(receive, send, self._wait_for_requests, lambda: self._drain(clients))
        return await lifespan.run(self._app, {**scope, _CLIENTS: clients})

    async def _follow(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_outermost, request = BILLS not in scope, object()
        bills = self._running[request] = scope.setdefault(BILLS, [])
        try:
            await self._app(scope, receive, send)
        finally:
            del self._running[request]
            for bill in bills:
                self._keepers.add(bill.ticket._keeper())
                if is_outermost:  # Cancelled, Django drops its view without closing the response.
                    bill.leave_to_keeper()

    async def _wait_for_requests(self) -> None:
        deadline = time.monotonic() + _REQUEST_SECONDS
        while self._running and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    async def _drain(self, clients: list[AsyncWeir]) -> None:
        """Ends only these requests' tickets. The process, and its other blocks, may go on."""
        keepers = {Keeper.of(await weir._owned.for_keeper()) for weir in clients}
        for bills in list(self._running.values()):
            for bill in bills:
                keepers.add(bill.ticket._keeper())
                bill.leave_to_keeper()
        busy = filter(None, keepers.union(self._keepers))
        await asyncio.gather(*(asyncio.to_thread(keeper.drain) for keeper in busy))


class _Lifespan:
    """Runs an application's lifespan, and plays whatever part of it the application leaves out."""

    def __init__(
        self,
        receive: Receive,
        send: Send,
        before_shutdown: Callable[[], Awaitable[None]],
        after_shutdown: Callable[[], Awaitable[None]],
    ) -> None:
        self._receive, self._send = receive, send
        self._before_shutdown, self._after_shutdown = before_shutdown, after_shutdown
        self._seen: set[str] = set()

    async def run(self, app: App, scope: Scope) -> None:
        try:
            await app(scope, self.receive, self.send)
        except Exception as error:
            if self._has_answered("startup"):
                if "lifespan.shutdown" in self._seen and not self._has_answered("shutdown"):
                    await self._after_shutdown()
                raise
            # By ASGI's rules, this is how an application says that it has no lifespan.
            if self._seen:
                logger.warning("going on without the application's lifespan: %r", error)
        for step in ("startup", "shutdown"):
            if "lifespan.startup.failed" in self._seen or self._has_answered(step):
                continue
            if f"lifespan.{step}" not in self._seen:
                await self.receive()
            await self.send({"type": f"lifespan.{step}.complete"})

    async def receive(self) -> Message:
        message = await self._receive()
        self._seen.add(message["type"])
        if message["type"] == "lifespan.shutdown":
            await self._before_shutdown()
        return message

    async def send(self, message: Message) -> None:
        if message["type"].startswith("lifespan.shutdown.") and "lifespan.shutdown" in self._seen:
            await self._after_shutdown()
        self._seen.add(message["type"])
        await self._send(message)

    def _has_answered(self, step: str) -> bool:
        return not self._seen.isdisjoint({f"lifespan.{step}.complete", f"lifespan.{step}.failed"})
