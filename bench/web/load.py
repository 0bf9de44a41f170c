"""Calls an application as an ASGI server would, in a process of its own, and prints what it saw."""

import asyncio
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections import Counter
from dataclasses import asdict, dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from bench.web.terms import App, Terms

TASKS = 200


@dataclass
class Traffic:
    """What the clients saw. The counts include the warm-up."""

    per_second: float = 0
    p50_ms: float = 0
    p99_ms: float = 0
    client_microseconds: float = 0
    served: int = 0
    refused: int = 0
    most_at_once: int = 0
    """Of one owner's requests."""


@dataclass
class _Clients:
    app: App
    terms: Terms
    traffic: Traffic = field(default_factory=Traffic)
    seconds: list[float] = field(default_factory=list)
    running: Counter[str] = field(default_factory=Counter)
    dice: random.Random = field(default_factory=lambda: random.Random(1))

    async def request(self, arrived_at: float) -> None:
        owner = f"{self.terms.prefix}{self.dice.randint(1, self.terms.owners)}"

        async def work() -> None:
            self.running[owner] += 1
            self.traffic.most_at_once = max(self.traffic.most_at_once, self.running[owner])
            await asyncio.sleep(0)
            self.running[owner] -= 1

        async def send(message: dict[str, Any]) -> None:
            if "status" in message:
                self.traffic.served += message["status"] == 200
                self.traffic.refused += message["status"] != 200

        await self.app({"type": "http", "headers": [], "owner": owner, "work": work}, None, send)
        self.seconds.append(time.perf_counter() - arrived_at)

    async def one_after_another(self, until: float) -> None:
        while (now := time.perf_counter()) < until:
            await self.request(now)

    async def at_random(self, until: float) -> None:
        """A request counts from when it was due, so a stall cannot hide the ones behind it."""
        due_at = time.perf_counter()
        async with asyncio.TaskGroup() as requests:
            while (due_at := due_at + self.dice.expovariate(self.terms.per_second)) < until:
                await asyncio.sleep(due_at - time.perf_counter())
                requests.create_task(self.request(due_at))

    async def measure(self) -> Traffic:
        await asyncio.gather(*(self.request(0) for _ in range(TASKS)))  # opens the connections
        self.seconds.clear()
        start, cpu = time.perf_counter(), time.process_time()
        until = start + self.terms.seconds
        if self.terms.per_second:
            await self.at_random(until)
        else:
            await asyncio.gather(*(self.one_after_another(until) for _ in range(TASKS)))
        self.traffic.per_second = len(self.seconds) / (time.perf_counter() - start)
        self.traffic.client_microseconds = 1e6 * (time.process_time() - cpu) / len(self.seconds)
        cuts = statistics.quantiles(self.seconds, n=100)
        self.traffic.p50_ms, self.traffic.p99_ms = 1000 * cuts[49], 1000 * cuts[98]
        return self.traffic


async def _measure(terms: Terms) -> Traffic:
    stack = import_module(f"bench.web.with_{'redis' if terms.stack == 'redis' else 'pgweir'}")
    async with stack.application(terms) as app:
        return await _Clients(app, terms).measure()


def run(terms: Terms, package: Path | None = None) -> Traffic:
    """With `package`, the process imports pgweir from that folder."""
    printed = subprocess.check_output(
        [sys.executable, "-m", __name__],
        input=json.dumps(asdict(terms)).encode(),  # An argument would show the password.
        env=os.environ | ({"PYTHONPATH": str(package)} if package else {}),
        timeout=terms.seconds + 120,
    )
    return Traffic(**json.loads(printed))


if __name__ == "__main__":
    print(json.dumps(asdict(asyncio.run(_measure(Terms(**json.load(sys.stdin)))))))
