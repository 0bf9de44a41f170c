"""The application behind pgweir's middleware."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from bench.web.terms import (
    BUCKET,
    CURRENCY,
    ESTIMATED_TOKENS,
    METADATA,
    PRICE,
    SPENDER,
    TOKENS,
    App,
    Terms,
    respond,
)
from pgweir import AsyncWeir
from pgweir.contrib.asgi import AdmissionMiddleware, Demand, ticket_of


@asynccontextmanager
async def application(terms: Terms) -> AsyncIterator[App]:
    def limits_of(owner: str) -> dict[str, Any]:
        if terms.stack == "plan":
            return {"costs": {"tokens": ESTIMATED_TOKENS}}
        requests = weir.rate_limit(f"rpm:{owner}", terms.requests_a_minute, "1 minute")
        tokens = weir.rate_limit(terms.tokens_key(owner), terms.tokens_a_minute, "1 minute")
        return {
            "rates": {"requests": requests, "tokens": (tokens, ESTIMATED_TOKENS)},
            "leases": {f"streams:{owner}": terms.slots},
        }

    def demand(scope: Any, _: object) -> Demand:
        money = weir.money(scope["owner"], CURRENCY, bucket=BUCKET)
        limits = limits_of(scope["owner"])
        return Demand(money, ESTIMATED_TOKENS * PRICE, spender=SPENDER, metadata=METADATA, **limits)

    async def chat(scope: Any, _: object, send: Any) -> None:
        await scope["work"]()
        ticket = ticket_of(scope)
        ticket.used = TOKENS * PRICE
        rate = "tokens" if terms.stack == "plan" else terms.tokens_key(scope["owner"])
        ticket.set_cost(rate, TOKENS)
        await respond(send, 200)

    async with AsyncWeir(terms.dsn) as weir:
        yield AdmissionMiddleware(chat, weir=weir, demand=demand)
