"""Bursts of requests under a team's budget, before and after an allowance renews."""

import time
from dataclasses import dataclass
from datetime import datetime, timedelta

from pgweir import Weir
from pgweir.demo.bursts import PRICE, Connection, Seller, value

ALLOWANCE, TEAM_BUDGET, TEAM = 100, 60, "team:1"
_DAY = timedelta(days=1)


@dataclass(frozen=True)
class Days:
    """How many requests each day served, and how things stand after the second."""

    served: tuple[int, int]
    left: int
    refusals: list[str]


def burst_across_renewal(seller: Seller, weir: Weir, db: Connection) -> Days:
    """Sets up a day that ends in two seconds, and runs a burst on each side of its end."""
    midnight: datetime = value(db, "select clock_timestamp() + interval '2 seconds'")
    credits = weir.credits(seller.owner, "api")
    credits.set_allowance(ALLOWANCE, _DAY, anchor=midnight)
    credits.set_budget([TEAM], TEAM_BUDGET, _DAY, anchor=midnight)

    def request(connection: Connection, key: int) -> None:
        bucket = weir.using(connection).credits(seller.owner, "api")
        bucket.deduct(PRICE, "request", spender=[TEAM, f"key:{key}"])

    seller.burst(request)
    wait = value(db, "select %s - clock_timestamp()", midnight)
    time.sleep(max(wait.total_seconds(), 0))
    seller.burst(request)

    times = [line.created_at for line in credits.statement() if line.kind == "deduct"]
    before = sum(at < midnight for at in times)
    refusals = [denial.message for denial in credits.check(PRICE, spender=[TEAM]).denials]
    return Days((before, len(times) - before), credits.balance(), refusals)
