"""A completion API that bills by the token. docs/web.md says how to run it.

Its limits are all in the plan files beside it.
"""

import asyncio
import hashlib
import hmac
import itertools
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import AwareDatetime, BaseModel, Field
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope

from pgweir import AsyncWeir, InvalidArgument, Jobs, Weir
from pgweir.contrib.asgi import AdmissionMiddleware, Demand, ticket_of

WEBHOOK_SECRET, ADMIN_TOKEN = os.environ["WEBHOOK_SECRET"], os.environ["ADMIN_TOKEN"]
SECONDS_A_TOKEN = 0.002
weir, jobs = AsyncWeir(), Jobs()


@dataclass(frozen=True)
class Caller:
    owner: str
    key_id: str


class Completion(BaseModel):
    prompt: str = Field(pattern=r"\w", max_length=10_000)
    max_tokens: int = Field(ge=1, le=1000)


class PaymentEvent(BaseModel):
    """From the time `created`, the customer is on this plan. One who cancels is on "free"."""

    customer: str
    plan: str
    created: AwareDatetime


def set_up() -> None:
    """Run on each deploy. A plan file that has changed reaches all its subscribers."""
    with Weir() as client, client.connect() as connection:
        connection.execute("create table if not exists api_keys (id text primary key, owner text)")
        for plan in Path(__file__).parent.glob("*.toml"):
            client.define_plan(plan)


def key_id_of(secret: str) -> str:
    """What the table, the budgets and the ledger know a key by. None of them sees the secret."""
    return hashlib.sha256(secret.encode()).hexdigest()


def issue_key(owner: str) -> str:
    """Returns a new API key. An owner who is on no plan yet starts on Free."""
    secret = secrets.token_urlsafe()
    with Weir() as client, client.connect() as connection, connection.transaction():
        connection.execute("insert into api_keys values (%s, %s)", [key_id_of(secret), owner])
        # Dated before every payment event, so that it neither undoes one nor makes one stale.
        client.using(connection).subscribe(owner, "free", as_of=datetime.fromtimestamp(0, UTC))
    return secret


async def select(query: str, *arguments: object) -> Any:
    async def fetch(tx: Any) -> Any:
        return await (await tx.connection.execute(query, arguments)).fetchall()

    return await weir.run(fetch)


async def find_caller(request: Request) -> Caller | None:
    key_id = key_id_of(request.headers.get("authorization", "").removeprefix("Bearer "))
    rows = await select("select owner from api_keys where id = %s", key_id)
    return Caller(rows[0][0], key_id) if rows else None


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
        spender=[f"key:{caller.key_id}"],
        costs={"tokens": most},
        ttl="1 minute",
        description="completion",
    )


async def signed_in(request: Request) -> Caller:
    caller: Caller | None = request.state.caller
    if caller is None:
        raise HTTPException(401, "Unknown API key", {"WWW-Authenticate": "Bearer"})
    return caller


async def signed_by_provider(request: Request, x_signature: Annotated[str, Header()] = "") -> None:
    """The signature is the body's HMAC-SHA256, in hex."""
    expected = hmac.new(WEBHOOK_SECRET.encode(), await request.body(), "sha256").hexdigest()
    if not hmac.compare_digest(x_signature.encode(), expected.encode()):
        raise HTTPException(401, "Bad signature")


async def is_admin(authorization: Annotated[str, Header()] = "") -> None:
    if not hmac.compare_digest(authorization.encode(), f"Bearer {ADMIN_TOKEN}".encode()):
        raise HTTPException(401, "Unknown admin token", {"WWW-Authenticate": "Bearer"})


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with weir:
        yield


app = FastAPI(lifespan=lifespan)
app.add_middleware(AdmissionMiddleware, weir=weir, demand=demand)


@app.exception_handler(InvalidArgument)
async def bad_argument(_: Request, error: InvalidArgument) -> JSONResponse:
    """Such as an unknown plan, or a month that has not ended."""
    return JSONResponse({"code": error.code}, 422)


@app.post("/completions", dependencies=[Depends(signed_in)])
async def complete(completion: Completion, request: Request) -> StreamingResponse:
    """Streams a token to a line. The model only repeats the prompt's words."""
    ticket = ticket_of(request)
    ticket.set_cost("tokens", 0)

    async def tokens() -> AsyncIterator[str]:
        words = itertools.cycle(completion.prompt.split())
        for word in itertools.islice(words, completion.max_tokens):
            await asyncio.sleep(SECONDS_A_TOKEN)
            # Counted first, because after a hang-up the generator never gets past its `yield`.
            ticket.used += 1
            ticket.set_cost("tokens", ticket.used)
            yield f"{word}\n"

    return StreamingResponse(tokens(), media_type="text/plain")


@app.get("/balance")
async def balance(caller: Annotated[Caller, Depends(signed_in)]) -> dict[str, int]:
    return {"tokens": await weir.credits(caller.owner).balance()}


@app.post("/payments", dependencies=[Depends(signed_by_provider)])
async def payment(event: PaymentEvent) -> dict[str, bool]:
    """With `as_of`, an event that comes twice, or after a newer one, changes nothing."""
    return {"applied": await weir.subscribe(event.customer, event.plan, as_of=event.created)}


@app.post("/months/{month}/close", dependencies=[Depends(is_admin)])
async def close_month(month: str) -> dict[str, Any]:
    """Closes a month such as 2025-01, and reports on it. Asking again gives the same report."""
    since, until = edges_of(month)
    closed_until = await weir.books_closed_until()
    if closed_until is None or closed_until < until:
        await weir.close_books(until)
    invoices = {}
    for (owner,) in await select("select distinct owner from api_keys order by owner"):
        lines = await weir.credit_movements(since, until, owner=owner)
        if overage := sum(line.amount for line in lines if line.movement == "overage"):
            invoices[owner] = overage
    return {"roll_forward": await weir.credit_movements(since, until), "overage": invoices}


def edges_of(month: str) -> tuple[datetime, datetime]:
    try:
        since = datetime.strptime(month, "%Y-%m").replace(tzinfo=UTC)
        return since, (since + timedelta(days=31)).replace(day=1)
    except (ValueError, OverflowError):
        raise HTTPException(422, "A month is written as 2025-01") from None


@jobs.job(cron="0 3 * * *")
def audit_books() -> None:
    """Fails, for whoever is on call to see, if any balance disagrees with the ledger."""
    if problems := jobs.weir.verify_credits():
        raise RuntimeError(f"the books disagree: {problems}")
