"""The web application of the workload. It streams tokens, and charges one credit for each."""

import asyncio
import os
from collections.abc import AsyncIterator

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope

from pgweir import AsyncWeir
from pgweir.contrib.asgi import AdmissionMiddleware, Demand, ticket_of
from stress import world

weir = AsyncWeir(pool_size=4, lock_timeout=world.SHORT_LOCK_TIMEOUT, timeout=world.SHORT_TIMEOUT)


def demand(scope: Scope, receive: Receive) -> Demand:
    query = Request(scope).query_params
    return Demand(
        weir.credits(query["owner"]),
        int(query["reserve"]),
        spender=[os.environ["STRESS_SITE"]],
        ttl=world.STREAM_TTL,
        idempotency_key=query["key"],
        description=f"stream {query['key']}",
    )


async def stream(request: Request) -> Response:
    async def tokens() -> AsyncIterator[bytes]:
        for _ in range(int(request.query_params["tokens"])):
            await asyncio.sleep(world.SECONDS_A_TOKEN)
            ticket_of(request).used += 1
            yield b"token\n"

    return StreamingResponse(tokens())


async def show_error(request: Request, error: Exception) -> Response:
    return PlainTextResponse(repr(error), world.SITE_RAISED)


app = Starlette(
    routes=[Route("/", stream)],
    middleware=[Middleware(AdmissionMiddleware, weir=weir, demand=demand)],
    exception_handlers={Exception: show_error},
)
