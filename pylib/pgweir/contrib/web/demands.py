"""What an application says that a request needs."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from decimal import Decimal
from typing import Any

from pgweir.calls.keys import Key
from pgweir.calls.values import Duration, unfit, wrong_type
from pgweir.credits.bucket import Credits
from pgweir.credits.money import Money
from pgweir.limits.rates import RateLimit

Rate = RateLimit[Any] | tuple[RateLimit[Any], int]


@dataclass(frozen=True, slots=True)
class Demand:
    """What one request needs. Apart from the rates, the fields are the arguments of `admit`."""

    credits: Credits[Any] | Money[Any] | None = None
    amount: Decimal | int | None = None
    _: KW_ONLY
    rates: Mapping[str, Rate] = field(default_factory=dict)
    """The caller's own rates, each under the name that the RateLimit headers give it."""
    shared_rates: Iterable[Rate] = ()
    """Rates that others spend from too. They are enforced, but no header shows them."""
    leases: Mapping[Any, int] = field(default_factory=dict)
    costs: Mapping[str, int] = field(default_factory=dict)
    spender: Iterable[str] | None = None
    ttl: Duration | None = None
    idempotency_key: Key | None = None
    description: str | None = None
    metadata: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.rates, Mapping):
            raise wrong_type("rates", "a mapping of names to rate limits", self.rates)
        if not all(
            isinstance(name, str) and re.fullmatch(r"[\w.-]+", name, re.A) for name in self.rates
        ):
            raise unfit("rates", "must be named with ASCII letters, digits, '_', '.' and '-'")


def admit(weir: Any, demand: Demand) -> Any:
    """What `admit` of a sync or an async client gives for the demand."""
    if not isinstance(demand, Demand):
        raise wrong_type("the result of `demand`", "a Demand or None", demand)
    return weir.admit(
        demand.credits,
        demand.amount,
        rates=[*demand.rates.values(), *demand.shared_rates],
        leases=demand.leases,
        costs=demand.costs,
        spender=demand.spender,
        ttl=demand.ttl,
        idempotency_key=demand.idempotency_key,
        description=demand.description,
        metadata=demand.metadata,
    )


def unmetered(weir: Any, demand: Demand) -> Any:
    """The block that takes the place of `admit`'s while the server is away."""
    return weir._unmetered(
        demand.credits,
        spender=demand.spender,
        description=demand.description,
        metadata=demand.metadata,
    )
