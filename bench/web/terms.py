"""What the applications charge and allow, and how one is run."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

App = Callable[[Any, Any, Any], Awaitable[None]]
"""An ASGI application. Its scope has the customer's `owner`, and a `work` to await."""

BUCKET, CURRENCY, SPENDER = "usd", "USD", ["team:1", "key:9"]
ESTIMATED_TOKENS, TOKENS, PRICE = 4096, 731, Decimal("0.00001")
METADATA = {"model": "large", "route": "/v1/chat"}


@dataclass(frozen=True)
class Terms:
    """One run. By default no limit refuses."""

    stack: str
    """pgweir, plan (pgweir with a named plan) or redis."""
    dsn: str
    seconds: float
    owners: int
    prefix: str = "org:"
    redis: str = ""
    shares_tokens: bool = False
    """Whether all owners spend from one rate of tokens."""
    per_second: float = 0
    """Requests arrive at random at this rate. With 0, 200 tasks each send one after another."""
    requests_a_minute: int = 600_000
    tokens_a_minute: int = 1_000_000_000
    slots: int = 1000

    def tokens_key(self, owner: str) -> str:
        return "tpm" if self.shares_tokens else f"tpm:{owner}"


async def respond(send: Any, status: int) -> None:
    await send({"type": "http.response.start", "status": status, "headers": []})
    await send({"type": "http.response.body", "body": b"{}"})
