"""The same application as it is usually built: rates and a counter on Redis, and a balance in SQL.

It has no allowance and no budgets, and never corrects the rate of tokens, since `limits` cannot.
"""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from limits import RateLimitItemPerMinute
from limits.aio.storage import RedisStorage
from limits.aio.strategies import SlidingWindowCounterRateLimiter
from psycopg_pool import AsyncConnectionPool
from redis.asyncio import ConnectionPool, Redis

from bench.web.terms import ESTIMATED_TOKENS, METADATA, PRICE, TOKENS, App, Terms, respond

TABLES = """
    create table balances (owner text primary key, micros bigint not null) with (fillfactor = 50);
    create table charges (
      owner text, id bigserial, micros bigint not null, at timestamptz default now(),
      metadata jsonb, primary key (owner, id))"""
_RESERVE = """
    update balances set micros = micros - %(reserved)s
    where owner = %(owner)s and micros >= %(reserved)s"""
_SETTLE = """
    with refunded as (
      update balances set micros = micros + %(reserved)s - %(used)s where owner = %(owner)s)
    insert into charges (owner, micros, metadata) values (%(owner)s, %(used)s, %(metadata)s)"""


def _micros(tokens: int) -> int:
    return int(tokens * PRICE * 1_000_000)


@asynccontextmanager
async def application(terms: Terms) -> AsyncIterator[App]:
    connections = ConnectionPool.from_url(terms.redis, max_connections=10_000)
    redis = Redis(connection_pool=connections)
    limiter = SlidingWindowCounterRateLimiter(
        RedisStorage(f"async+{terms.redis}", implementation="redispy", connection_pool=connections)
    )
    requests = RateLimitItemPerMinute(terms.requests_a_minute)
    tokens = RateLimitItemPerMinute(terms.tokens_a_minute)

    async def write(statement: str, **figures: object) -> int:
        async with pool.connection() as db:
            reserved = {"reserved": _micros(ESTIMATED_TOKENS)}
            return (await db.execute(statement.encode(), figures | reserved)).rowcount

    async def serve(owner: str, scope: Any) -> int:
        if not await write(_RESERVE, owner=owner):
            return 402
        await scope["work"]()
        await write(_SETTLE, owner=owner, used=_micros(TOKENS), metadata=json.dumps(METADATA))
        return 200

    async def chat(scope: Any, _: object, send: Any) -> None:
        owner, status = scope["owner"], 429
        if await limiter.hit(requests, f"rpm:{owner}") and await limiter.hit(
            tokens, terms.tokens_key(owner), cost=ESTIMATED_TOKENS
        ):
            try:
                if await redis.incr(f"streams:{owner}") <= terms.slots:
                    status = await serve(owner, scope)
            finally:
                await redis.decr(f"streams:{owner}")
        await respond(send, status)

    pool = AsyncConnectionPool(terms.dsn, min_size=10, kwargs={"autocommit": True}, open=False)
    try:
        async with pool:
            yield chat
    finally:
        await connections.aclose()
