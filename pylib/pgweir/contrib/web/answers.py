"""What a client is told: refusals, and the RateLimit headers."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import psycopg

from pgweir.admission.results import AdmissionDenial, AdmissionDenied, LimitStatus
from pgweir.contrib.web.demands import Demand
from pgweir.errors import WeirError
from pgweir.problems import SOON_SECONDS, Problem, problem_for, seconds_until

logger = logging.getLogger("pgweir")


@dataclass(frozen=True, slots=True)
class Refusal(Problem):
    """Why a request is turned away, and the parts of the default response."""

    denials: list[AdmissionDenial]
    """Every limit that refused. They name keys and figures, which may be another party's."""


def refusal_for(error: Exception, demand: Demand) -> Refusal:
    """The answer to a request whose admission raised. A fault of the program is raised again."""
    problem = _problem_of(error, demand)
    headers, denials = problem.headers, []
    if isinstance(error, AdmissionDenied):
        wait = int(headers["Retry-After"]) if "Retry-After" in headers else None
        headers, denials = rate_headers(demand, error.limits, wait) | headers, error.denials
    elif problem.code == "unavailable":
        logger.warning("could not admit a request: %s", error)
    return Refusal(problem.status, problem.code, problem.detail, headers, denials)


def _problem_of(error: Exception, demand: Demand) -> Problem:
    if isinstance(error, psycopg.OperationalError):
        return problem_for("unavailable", SOON_SECONDS)
    faults = {"server_error", "invalid_request"}
    if not isinstance(demand.idempotency_key, str):  # No client can send another kind.
        faults.add("invalid_idempotency_key")
    if not isinstance(error, WeirError) or error.problem.code in faults:
        raise error
    return error.problem


def rate_headers(
    demand: Demand, limits: list[LimitStatus], retry_after: int | None, given_back: bool = False
) -> dict[str, str]:
    """RateLimit and RateLimit-Policy for the plan's rates and the demand's named ones, if any.

    `given_back` says that the figures in `limits` count costs that have since been returned.
    """
    policies, states = [], []
    for name, (windows, cost) in _named_windows(demand, limits).items():
        if window := min(windows, key=lambda w: w.remaining, default=None):
            length = math.ceil(window.per_seconds)
            latest = length if retry_after is None else min(length, retry_after)
            remaining = window.remaining + (cost if given_back else 0)
            refill = min(seconds_until(window.refills_at), latest)
            policies.append(f'"{name}";q={window.max_hits};w={length}')
            states.append(f'"{name}";r={remaining};t={refill}')
    if not policies:
        return {}
    return {"RateLimit-Policy": ", ".join(policies), "RateLimit": ", ".join(states)}


def _named_windows(
    demand: Demand, limits: list[LimitStatus]
) -> dict[str, tuple[list[LimitStatus], int]]:
    named: dict[str, tuple[list[LimitStatus], int]] = {}
    for limit in limits:
        if limit.name:
            named.setdefault(limit.name, ([], demand.costs.get(limit.name, 1)))[0].append(limit)
    for name, item in demand.rates.items():
        rate, cost = item if isinstance(item, Sequence) else (item, 1)
        windows = [w for w in limits if (w.key, w.max_hits) == (rate.key, rate.max_hits)]
        named[name] = named.get(name, ([], cost))[0] + windows, cost
    return named
