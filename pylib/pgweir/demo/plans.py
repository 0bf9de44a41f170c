"""A month on a plan: budgets and overage under bursts, its end, and books that stay closed."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from pgweir import Weir
from pgweir.clock import Clock
from pgweir.demo.bursts import PRICE, Connection, Seller

ALLOWANCE, OVERAGE, TEAM_BUDGET, LATE = 100, 50, 80, 15
JANUARY, FEBRUARY, MARCH = (datetime(2025, month, 1, tzinfo=UTC) for month in (1, 2, 3))
_OWNER, _BUCKET, _HOUR = "org:1", "api", timedelta(hours=1)
_PLAN = {
    "name": "pro",
    "allowances": {
        _BUCKET: {"amount": ALLOWANCE, "overage_max": OVERAGE, "anchor": JANUARY.isoformat()}
    },
    "budgets": [{"bucket": _BUCKET, "each": "team:", "max": TEAM_BUDGET}],
}


@dataclass(frozen=True)
class Burst:
    """How many of a team's requests the plan allows, how many were served, and why no more."""

    month: str
    team: str
    allowed: int
    served: int
    refusal: str


@dataclass(frozen=True)
class Books:
    """A month's roll-forward, without the movements that are 0, and its usage report's total."""

    lines: dict[str, int]
    usage: int


@dataclass(frozen=True)
class Months:
    """The bursts, January as it was closed and after late usage, and February so far."""

    bursts: list[Burst]
    closed: Books
    afterwards: Books
    february: Books

    @property
    def is_as_planned(self) -> bool:
        spent = TEAM_BUDGET + LATE
        given = {"opening": 0, "allowances": ALLOWANCE}
        january = given | {"spent (allowance)": -ALLOWANCE, "closing": 0}
        january |= {"overage": OVERAGE, "spent (overage)": -OVERAGE}
        february = given | {"spent (allowance)": -spent, "closing": ALLOWANCE - spent}
        return (
            all(burst.served == burst.allowed for burst in self.bursts)
            and self.closed == self.afterwards == Books(january, ALLOWANCE + OVERAGE)
            and self.february == Books(february, spent)
        )


def close_a_month(seller: Seller, weir: Weir, dsn: str) -> Months:
    """Two teams use January up. In February one goes on, January closes, and usage comes late."""
    weir.define_plan(_PLAN)
    with Clock(dsn) as clock:
        clock.set(FEBRUARY - _HOUR)
        weir.subscribe(_OWNER, "pro")
        bursts = [
            _burst(seller, weir, "January", "team:1", TEAM_BUDGET),
            _burst(seller, weir, "January", "team:2", ALLOWANCE + OVERAGE - TEAM_BUDGET),
        ]
        clock.set(FEBRUARY + _HOUR)
        bursts.append(_burst(seller, weir, "February", "team:1", TEAM_BUDGET))
        weir.close_books(FEBRUARY)
        closed = _books(weir, JANUARY, FEBRUARY)
        weir.credits(_OWNER, _BUCKET).record_usage(LATE, FEBRUARY - _HOUR, "export")
        afterwards = _books(weir, JANUARY, FEBRUARY)
        return Months(bursts, closed, afterwards, _books(weir, FEBRUARY, MARCH))


def _burst(seller: Seller, weir: Weir, month: str, team: str, room: int) -> Burst:
    credits = weir.credits(_OWNER, _BUCKET)

    def request(connection: Connection, key: int) -> None:
        bucket = weir.using(connection).credits(_OWNER, _BUCKET)
        bucket.deduct(PRICE, "request", spender=[team, f"key:{key}"])

    def served() -> int:
        return sum(line.kind == "deduct" for line in credits.statement())

    before = served()
    seller.burst(request)
    refusal = ", ".join(denial.code for denial in credits.check(PRICE, spender=[team]).denials)
    return Burst(month, team, room // PRICE, served() - before, refusal)


def _books(weir: Weir, since: datetime, until: datetime) -> Books:
    lines = {
        f"{line.movement} ({line.source})" if line.source else line.movement: int(line.amount)
        for line in weir.credit_movements(since, until, _BUCKET)
        if line.amount or line.movement in ("opening", "closing")
    }
    usage = weir.credits(_OWNER, _BUCKET).usage(since, until)
    return Books(lines, sum(line.amount for line in usage))
