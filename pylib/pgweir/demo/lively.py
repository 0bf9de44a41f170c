"""A private server with three weeks of a made-up company, which goes on working."""

import logging
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from importlib.resources import files

from pgweir import Jobs, PermanentFailure, Refused
from pgweir.clock import Clock
from pgweir.cluster import scratch_database
from pgweir.worker.inline import run_due_jobs

_PLANS = {
    "acme": "scale",
    "birchwood": "scale",
    "cobalt": "team",
    "driftless": "team",
    "ember": "team",
    "fennel": "free",
    "glasswing": "free",
}
_SPENDERS = [["team:search", "key:web"], ["team:search", "key:batch"], ["team:support", "key:bot"]]
_MOVES = ["submit"] * 4 + ["approve"] * 3 + ["reject", "pause", "resume", "sell"]


class Company:
    """It sells tokens by the plan, runs a marketplace, and has jobs."""

    def __init__(self, jobs: Jobs) -> None:
        self.jobs, self.weir, self._dice = jobs, jobs.weir, random.Random(7)
        self.send_receipt = jobs.job(name="send_receipt", queue="mail")(_send_receipt)
        self.import_catalog = jobs.job(name="import_catalog", queue="imports")(_import_catalog)
        self.send_report = jobs.job(name="send_report", queue="mail")(_send_report)

    def found(self, now: datetime) -> None:
        with self.weir.connect() as db:
            db.execute((files("pgweir.demo") / "lively.sql").read_bytes())
        for name, plan in _PLANS.items():
            self.weir.subscribe(f"org:{name}", plan)
            self.send_report.set_periodic(f"report:{name}", "0 8 * * mon", {"to": name})
        acme = self.weir.money("org:acme", "USD")
        acme.add(
            Decimal(40), "Launch offer", category="promotional", expires_at=now + timedelta(45)
        )
        acme.set_budget(["team:support"], Decimal(90))
        self.weir.credits("org:acme", "images").add(5000, "Image pack", category="paid")

    def work(self, requests: int) -> None:
        """Some requests, moves and jobs."""
        dice, listings = self._dice, self.weir.lifecycle("listing")
        for _ in range(requests):
            (name,) = dice.choices(list(_PLANS), [9, 5, 3, 2, 2, 1, 1])
            self._request(name, Decimal(dice.randint(20, 380)) / 100, dice.choice(_SPENDERS))
            with suppress(Refused):
                listings.subject(dice.randint(1, 60)).apply(
                    dice.choice(_MOVES), actor=f"org:{name}"
                )
        self.weir.credits("org:acme", "images").deduct(
            requests * dice.randint(2, 6), allow_overdraft=True
        )
        self.send_receipt.enqueue_many(
            [{"order": dice.randint(1000, 9999)} for _ in range(requests)]
        )
        run_due_jobs(self.jobs)
        while self.weir.sweep_step():
            pass

    def _request(self, name: str, price: Decimal, spender: list[str]) -> None:
        wallet, costs = self.weir.money(f"org:{name}", "USD"), {"tokens": int(price * 2000)}
        with (
            suppress(Refused),
            self.weir.admit(wallet, price, spender=spender, costs=costs) as ticket,
        ):
            ticket.used = price

    def have_trouble(self) -> None:
        """What the console is for: full limits, unpaid usage, a failed group and a paused queue."""
        weir = self.weir
        with self.jobs.group(then=self.send_report.prepare("operations")) as group:
            self.import_catalog.options(group=group).enqueue_many(
                {"supplier": n} for n in range(12)
            )
        run_due_jobs(self.jobs)
        weir.pause_queue("imports")
        self.import_catalog.enqueue_many({"supplier": n} for n in range(20, 24))
        weir.rate_limit("login:fennel", 5, "1 day").spend(5)
        for _ in range(3):
            weir.breaker("payments-api", 3, "1 day").record_failure()
        acme, cobalt = (weir.money(f"org:{name}", "USD") for name in ("acme", "cobalt"))
        streaming = weir.try_admit(acme, Decimal(4), ttl="1 day")
        weir.report_usage(streaming.ticket or "", Decimal("1.25"))
        for _ in range(8):
            self._request("acme", Decimal("2.95"), _SPENDERS[0])
        with suppress(Refused), weir.admit(cobalt, Decimal("0.01")) as runaway:
            runaway.used = Decimal(180)
        weir.lifecycle("listing").subject(7).freeze(reason="Reported as a fake", actor="moderation")


async def _send_receipt(order: int) -> None:
    if order % 173 == 0:
        raise PermanentFailure(f"the address of order {order} bounced")


async def _import_catalog(supplier: int) -> int:
    if supplier == 9:
        raise PermanentFailure("the feed is not valid XML\nline 212: unclosed tag <price>")
    return 40 * supplier


async def _send_report(to: str) -> None:
    pass


def fill(company: Company, dsn: str, days: int = 21) -> None:
    """Lives through so many days, up to now: each in one step, and the last by the hour."""
    now, dice = datetime.now(UTC), random.Random(3)
    with Clock(dsn) as clock:
        company.found(clock.set(now - timedelta(days)))
        for hours in [*range(24 * (days - 1), 24, -24), *range(23, 0, -1)]:
            clock.set(now - timedelta(hours=hours))
            company.work(dice.randint(25, 50) if hours > 24 else dice.randint(1, 4))
    company.have_trouble()


@contextmanager
def lively_database() -> Iterator[str]:
    """The DSN of the example, which is removed afterwards."""

    def carry_on() -> None:
        while not stopping.wait(60):
            company.work(1)

    logging.getLogger("pgweir.worker").disabled = True  # Its burials are part of the show.
    with scratch_database() as dsn, (jobs := Jobs(dsn)).weir:
        fill(company := Company(jobs), dsn)
        stopping, thread = threading.Event(), threading.Thread(target=carry_on)
        thread.start()
        try:
            yield dsn
        finally:
            stopping.set()
            thread.join()
