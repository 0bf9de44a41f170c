"""Comparisons of a whole metered request, and the audit of its limits."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import click

from bench.data import OWNERS
from bench.harness import Bench
from bench.sql_cases import Sides
from bench.web import load
from bench.web.terms import BUCKET, CURRENCY, ESTIMATED_TOKENS, PRICE, TOKENS, Terms
from bench.workloads import metered_customers

_MICROS = int(TOKENS * PRICE * 1_000_000)
_RESERVED_MICROS = int(ESTIMATED_TOKENS * PRICE * 1_000_000)
_ROOM = 40  # requests
_KEPT = ["credit_entries", "credit_subtotals", "credit_draws", "credit_holds"]
_FLOOR = """
    create table floor_counters (owner text, name text, used bigint, primary key (owner, name))
      with (fillfactor = 50);
    insert into floor_counters select owner, name, 0 from weir_private.credit_owners,
      unnest('{held,team,key,requests,tokens,streams}'::text[]) name;
    create table floor_tickets (ticket uuid primary key, owner text, metadata jsonb, charged bigint)
      with (fillfactor = 70);
    create table floor_charges (
      owner text, id bigserial, amount bigint, metadata jsonb, primary key (owner, id))"""


class _Application:
    """One side of a comparison, which remembers its runs."""

    def __init__(self, bench: Bench, stack: str, **terms: Any) -> None:
        self.terms = Terms(stack, bench.dsn, bench.options.seconds, **terms)
        self.runs: list[load.Traffic] = []

    def run(self, **changes: Any) -> load.Traffic:
        self.runs.append(traffic := load.run(replace(self.terms, **changes)))
        if traffic.refused:
            raise click.ClickException(f"{self.terms.stack} refused {traffic.refused} requests")
        return traffic

    def __call__(self) -> float:
        return self.run().per_second

    @property
    def served(self) -> int:
        return sum(traffic.served for traffic in self.runs)


def _subscribers(bench: Bench, prefix: str) -> None:
    """Owners with the limits of `metered_customers` and `Terms`, from a plan."""
    money = {"bucket": BUCKET, "currency": CURRENCY}
    plan = {
        "name": "pro",
        "allowances": {BUCKET: {"amount": 1_000_000, "currency": CURRENCY}},
        "budgets": [{"each": each, "max": 100_000, **money} for each in ("team:", "key:")],
        "rates": {
            "requests": {"max_hits": Terms.requests_a_minute, "per": "1 minute"},
            "tokens": {"max_hits": Terms.tokens_a_minute, "per": "1 minute"},
        },
        "slots": {"streams": {"max": Terms.slots}},
    }
    bench.run("select weir.define_plan(%s)", json.dumps(plan))
    bench.run(f"""select count(*) from generate_series(1, {OWNERS}) n,
                  weir.subscribe('{prefix}' || n, 'pro')""")


def _require(is_so: bool, fault: str) -> None:
    if not is_so:
        raise click.ClickException(fault)


def _audit_bills(bench: Bench, served: int) -> None:
    charged = bench.run("select -sum(amount) from weir.credit_entries where kind = 'capture'")
    _require(charged == served * _MICROS, f"{served} requests were charged {charged} in all")
    _require(not bench.run("select count(*) from weir.leases"), "a slot was not given back")


def audit_limits(bench: Bench, most: int = _ROOM) -> None:
    """The same crowd meets each kind of limit, on an owner of its own."""
    credit = _ROOM * _MICROS + _RESERVED_MICROS - 1
    metered_customers(bench, "allowance:", 1, allowance=credit)
    metered_customers(bench, "budget:", 1, budget=credit)
    metered_customers(bench, "rate:", 1)
    metered_customers(bench, "slots:", 1)
    crowd = partial(Terms, "pgweir", bench.dsn, 0.3, 1)
    for terms in (
        crowd("allowance:"),
        crowd("budget:"),
        crowd("rate:", requests_a_minute=_ROOM),
        crowd("slots:", slots=_ROOM),
    ):
        traffic = load.run(terms)
        let_in = traffic.most_at_once if terms.prefix == "slots:" else traffic.served
        _require(0 < let_in <= most and traffic.refused > 0, f"{terms.prefix} {let_in} got in")


def _bytes(bench: Bench, tables: list[str]) -> int:
    bench.run(f"vacuum full {', '.join(tables)}")
    return sum(bench.run("select pg_total_relation_size(%s)", table) for table in tables)


def _note_latency(bench: Bench, side: _Application) -> None:
    half = median(traffic.per_second for traffic in side.runs) / 2
    traffic = side.run(per_second=half, seconds=4 * bench.options.seconds)
    bench.notes[f"{side.terms.stack}, requests a second at half load"] = round(half)
    bench.notes[f"{side.terms.stack}, median ms"] = round(traffic.p50_ms, 1)
    bench.notes[f"{side.terms.stack}, 99th percentile ms"] = round(traffic.p99_ms, 1)


@contextmanager
def beside_redis(bench: Bench, **terms: Any) -> Iterator[tuple[_Application, _Application]]:
    from bench.peers.redis_limits import redis_server
    from bench.web.with_redis import TABLES

    metered_customers(bench)
    bench.run(TABLES)
    bench.run("insert into balances select owner, 1e12 from weir_private.credit_owners")
    # At a higher level, the hand-written balance would need retries of its own.
    bench.set_default("default_transaction_isolation", "read committed")
    with redis_server() as address:
        ours = _Application(bench, "pgweir", **terms)
        yield ours, _Application(bench, "redis", redis=address, **terms)
    _audit_bills(bench, ours.served)


@contextmanager
def in_detail(bench: Bench) -> Sides:
    """Also notes latencies and sizes, and audits the limits."""
    with beside_redis(bench, owners=OWNERS) as (ours, theirs):
        kept = [f"weir_private.{table}" for table in _KEPT]
        before = _bytes(bench, kept)
        yield ours, theirs
        bench.notes["pgweir, client microseconds"] = round(ours.runs[-1].client_microseconds)
        _note_latency(bench, ours)
        _note_latency(bench, theirs)
    bench.notes["pgweir, bytes kept"] = (_bytes(bench, kept) - before) // ours.served
    tickets = _bytes(bench, ["weir_private.ticket"])
    bench.notes["pgweir, bytes kept for a day"] = tickets // ours.served
    bench.notes["redis, bytes kept"] = _bytes(bench, ["charges"]) // theirs.served
    audit_limits(bench)


@contextmanager
def by_plan(bench: Bench) -> Sides:
    metered_customers(bench)
    _subscribers(bench, "subscriber:")
    # A spender's first request opens its budgets, which an owner in use has behind it.
    bench.run(f"""select count(*) from generate_series(1, {OWNERS}) n, weir.deduct_credits(
                  'subscriber:' || n, 1, bucket => '{BUCKET}', spender => '{{team:1,key:9}}')""")
    planned = _Application(bench, "plan", owners=OWNERS, prefix="subscriber:")
    spelt_out = _Application(bench, "pgweir", owners=OWNERS)
    yield planned, spelt_out
    _audit_bills(bench, planned.served + spelt_out.served)


@contextmanager
def beside_floor(bench: Bench) -> Sides:
    variables = metered_customers(bench)
    bench.run(_FLOOR)
    yield (
        lambda: bench.pgbench("request", None, False, **variables).per_second,
        lambda: bench.pgbench("request_floor", None, False, **variables).per_second,
    )
