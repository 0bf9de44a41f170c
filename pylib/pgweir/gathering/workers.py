"""Sends each call to the Citus worker that has its key.

Any node can answer any call, so a map that is out of date costs only time.
"""

import struct
import time
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from pgweir.calls.call import Call, Rows, repeatable, scalars
from pgweir.calls.catalog import facts_of
from pgweir.calls.executor import AsyncExecutor, Forwarding
from pgweir.errors import Unavailable, WeirError, is_overload

MAP_SECONDS = 10.0
_LOOK_SECONDS = 2
Node = tuple[str, int]
_BITS = 0xFFFFFFFF


class ToWorkers(Forwarding):
    """Wraps the coordinator's executor. `executor_for` makes one like it for a host and a port."""

    def __init__(self, inner: AsyncExecutor, executor_for: Callable[[Node], AsyncExecutor]) -> None:
        super().__init__(inner)
        self._executor_for = executor_for
        self._workers: dict[Node, AsyncExecutor] = {}
        self._shards: list[dict[str, Any]] = []
        self._look_at = 0.0

    async def fetch(self, call: Call[Any]) -> Rows:
        if (key := key_of(call)) and (node := await self._node_of(key)):
            if node not in self._workers:
                self._workers.setdefault(node, self._executor_for(node))
            try:  # A copy, since gathering shortens the timeouts of the call that it is given.
                return await self._workers[node].fetch(replace(call))
            except Unavailable as error:
                if is_overload(error):
                    raise
                # Nothing was sent. Pass the worker over until the next look.
                self._shards = [s | {"host": None} if _node(s) == node else s for s in self._shards]
        return await self._inner.fetch(call)

    async def _node_of(self, key: str) -> Node | None:
        if (now := time.monotonic()) >= self._look_at:
            self._look_at = now + MAP_SECONDS
            with suppress(WeirError):  # as on a server that is not distributed
                listing = replace(repeatable("list_shards", scalars), timeout=_LOOK_SECONDS)
                self._shards = await self._inner.run(listing)
        shards = self._shards
        place = bisect_right(shards, hashtext(key), key=lambda shard: shard["lowest_hash"])
        return _node(shards[place - 1]) if place else None

    async def close(self) -> None:
        for executor in (*self._workers.values(), self._inner):
            await executor.close()


def _node(shard: dict[str, Any]) -> Node | None:
    return shard["host"] and (shard["host"], shard["port"])


def key_of(call: Call[Any]) -> str | None:
    """The owner, key or ticket that decides where a call is best made."""
    if call.keys:
        return call.keys[0][1]
    facts = facts_of(call.function)
    name, first = next(zip(facts.parameters, call.arguments, strict=False), (None, None))
    is_keyed = name in ("owner", "key", "ticket") and isinstance(first, str) and not facts.is_slow
    return (str(first)[:32] if name == "ticket" else str(first)) if is_keyed else None


@lru_cache(maxsize=65536)
def hashtext(key: str) -> int:
    """PostgreSQL's hash of UTF-8 text on a little-endian server, which is Jenkins's lookup3."""
    data = key.encode(errors="replace")
    whole = len(data) // 12 * 12
    tail = (data[whole : whole + 8].ljust(8, b"\0") + b"\0" + data[whole + 8 :]).ljust(12, b"\0")
    state = [0x9E3779B9 + len(data) + 3923095] * 3
    for block, words in enumerate(struct.iter_unpack("<3I", data[:whole] + tail)):
        a, b, c = ((part + word) & _BITS for part, word in zip(state, words, strict=True))
        if block < whole // 12:
            for bits in (4, 6, 8, 16, 19, 4):
                a, b, c = b, (c + b) & _BITS, ((a - c) & _BITS) ^ _rotated(c, bits)
        state = [a, b, c]
    for bits in (14, 11, 25, 16, 4, 14, 24):
        a, b, c = b, ((c ^ b) - _rotated(b, bits)) & _BITS, a
    return int(b - (b >> 31 << 32))


def _rotated(word: int, bits: int) -> int:
    return (word << bits | word >> (32 - bits)) & _BITS
