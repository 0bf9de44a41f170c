"""A completion API that bills by the token. docs/web.md says how to run it."""

import asyncio
import hashlib
import itertools
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope

from pgweir import AsyncWeir, Jobs, RateLimit, Weir
from pgweir.contrib.asgi import AdmissionMiddleware, Demand, ticket_of


@dataclass(frozen=True)
class Plan:
    tokens_a_month: int
    tokens_a_day_per_key: int
    tokens_a_minute: int
    requests_a_minute: int
    streams: int


PLANS = {"free": Plan(1000, 600, 2000, 5, 1), "pro": Plan(1_000_000, 100_000, 50_000, 600, 20)}
SECONDS_A_TOKEN = 0.002
weir, jobs = AsyncWeir(), Jobs()


@dataclass(frozen=True)
class Caller:
    owner: str
    key_id: str
    plan: Plan

    @property
    def tokens(self) -> RateLimit[Any]:
        return weir.rate_limit(f"tokens:{self.owner}", self.plan.tokens_a_minute, "1 minute")

    @property
    def requests(self) -> RateLimit[Any]:
        return weir.rate_limit(f"requests:{self.owner}", self.plan.requests_a_minute, "1 minute")


class Completion(BaseModel):
    prompt: str = Field(pattern=r"\w", max_length=10_000)
    max_tokens: int = Field(ge=1, le=1000)


def key_id_of(secret: str) -> str:
    """What the table, the budgets and the ledger know a key by. None of them sees the secret."""
    return hashlib.sha256(secret.encode()).hexdigest()


def issue_key(owner: str, plan_name: str) -> str:
    """Puts the owner on a plan, and returns a new API key with a daily budget of its own."""
    plan, secret = PLANS[plan_name], secrets.token_urlsafe()
    with Weir() as client, client.connect() as connection, connection.transaction():
        connection.execute(
            "create table if not exists api_keys (id text primary key, owner text, plan text)"
        )
        connection.execute("insert into api_keys values (%s, %s)", [key_id_of(secret), owner])
        connection.execute("update api_keys set plan = %s where owner = %s", [plan_name, owner])
        account = client.using(connection).credits(owner)
        account.set_allowance(plan.tokens_a_month, "1 month")
        account.set_budget([key_id_of(secret)], plan.tokens_a_day_per_key, "1 day")
    return secret


async def find_caller(request: Request) -> Caller | None:
    key_id = key_id_of(request.headers.get("authorization", "").removeprefix("Bearer "))

    async def look_up(tx: Any) -> Any:
        query = "select owner, plan from api_keys where id = %s"
        return await (await tx.connection.execute(query, [key_id])).fetchone()

    row = await weir.run(look_up)
    return Caller(row[0], key_id, PLANS[row[1]]) if row else None


async def demand(scope: Scope, receive: Receive) -> Demand | None:
    """Reserves the most that a completion may cost. The routes turn away what this leaves out."""
    request = Request(scope, receive)
    caller = request.state.caller = await find_caller(request)
    if caller is None or request.method != "POST":
        return None
    try:
        # Parsed as FastAPI parses it, so that no body reaches the route without a ticket.
        most = Completion.model_validate(await request.json()).max_tokens
    except (ValueError, RecursionError, ClientDisconnect):
        return None
    return Demand(
        weir.credits(caller.owner),
        most,
        spender=[caller.key_id],
        rates={"requests": caller.requests, "tokens": (caller.tokens, most)},
        leases={f"streams:{caller.owner}": caller.plan.streams},
        ttl="1 minute",
        description="completion",
    )


async def signed_in(request: Request) -> Caller:
    caller: Caller | None = request.state.caller
    if caller is None:
        raise HTTPException(401, "Unknown API key", {"WWW-Authenticate": "Bearer"})
    return caller


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with weir:
        yield


app = FastAPI(lifespan=lifespan)
app.add_middleware(AdmissionMiddleware, weir=weir, demand=demand)


@app.post("/completions")
async def complete(
    completion: Completion, request: Request, caller: Annotated[Caller, Depends(signed_in)]
) -> StreamingResponse:
    """Streams a token to a line. The model only repeats the prompt's words."""
    ticket = ticket_of(request)
    ticket.set_cost(caller.tokens, 0)

    async def tokens() -> AsyncIterator[str]:
        words = itertools.cycle(completion.prompt.split())
        for word in itertools.islice(words, completion.max_tokens):
            await asyncio.sleep(SECONDS_A_TOKEN)
            # Counted first, because after a hang-up the generator never gets past its `yield`.
            ticket.used += 1
            ticket.set_cost(caller.tokens, ticket.used)
            yield f"{word}\n"

    return StreamingResponse(tokens(), media_type="text/plain")


@app.get("/balance")
async def balance(caller: Annotated[Caller, Depends(signed_in)]) -> dict[str, int]:
    return {"tokens": await weir.credits(caller.owner).balance()}


@jobs.job(cron="0 3 * * *")
def audit_books() -> None:
    """Fails, for whoever is on call to see, if any balance disagrees with the ledger."""
    if problems := jobs.weir.verify_credits():
        raise RuntimeError(f"the books disagree: {problems}")
