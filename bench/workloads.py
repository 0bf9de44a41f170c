"""Calls as applications make them. They use only SQL that the last release has too.

To add one, write its pgbench script and a function that makes its data, and list it in WORKLOADS.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass

from bench import data
from bench.harness import Bench

Variables = dict[str, object]
SUBJECTS = 10_000


@dataclass(frozen=True)
class Workload:
    name: str
    script: str
    prepare: Callable[[Bench], Variables]
    """Makes the data, and returns the script's variables."""
    calls: int = 1
    """In one pass of the script."""


def closed_listings(bench: Bench, name: str) -> Variables:
    subjects = bench.sized(SUBJECTS)
    bench.run(f"""
        create table {name} (
          id bigint primary key, user_id bigint, status text, price integer,
          published_at timestamptz);
        create index on {name} (user_id) where status = 'active';
        insert into {name}
        select n, 1 + n % {data.OWNERS}, 'closed', 5 from generate_series(0, {subjects - 1}) n""")
    return {"lifecycle": name, "subjects": subjects}


def _define(bench: Bench, name: str, active: Variables, opening: Variables) -> None:
    definition = {
        "name": name,
        "table": name,
        "key": "id",
        "column": "status",
        "initial": "closed",
        "states": {"closed": {}, "active": active},
        "transitions": {
            "open": {"from": ["closed"], "to": "active", **opening},
            "close": {"from": ["active"], "to": "closed", "run_by": "any"},
        },
    }
    bench.run("select weir.define_lifecycle(%s)", json.dumps(definition))
    # A row's first move also adopts it, which a table in use has behind it.
    bench.run("select weir.adopt_subjects(%s, batch_size => %s)", name, SUBJECTS)
    # The script would time denials without a word, so these make sure that there are none.
    for transition in ("open", "close"):
        bench.run("select weir.apply_transition(%s, '0', %s, 'seller')", name, transition)


def _plain(bench: Bench) -> Variables:
    """A quota, and no other rule."""
    variables = closed_listings(bench, "plain")
    _define(bench, "plain", {"quotas": [{"max": 50, "scope": ["user_id"]}]}, {})
    return variables


def _rich(bench: Bench) -> Variables:
    """A guard, a computed max, a stamp, a ttl, a cost and a job."""
    variables = closed_listings(bench, "rich")
    data.fund(bench)
    bench.run(f"""
        create table plans (user_id bigint primary key, max integer);
        insert into plans select n, 50 from generate_series(1, {data.OWNERS}) n;
        create function has_price(listing rich, context weir.transition_context) returns text
        language sql stable return case when (listing).price is null then 'price_missing' end;
        create function plan_max(listing rich) returns integer
        language sql stable return (select max from plans where user_id = (listing).user_id)""")
    active: Variables = {
        "quotas": [{"max": {"function": "plan_max"}, "scope": ["user_id"]}],
        "stamps": ["published_at"],
        "ttl": "30 days",
        "expires_via": "close",
    }
    opening: Variables = {
        "guards": ["has_price"],
        "requires_actor": True,
        "max_occurrences": 100_000,
        "costs": {"amount": {"column": "price"}, "owner": {"column": "user_id", "prefix": "user:"}},
        "enqueues": ["index"],
    }
    _define(bench, "rich", active, opening)
    return variables


def _funded(bench: Bench) -> Variables:
    data.fund(bench)
    return {"owners": data.OWNERS, "prefix": "user:"}


def _granted(bench: Bench) -> Variables:
    """Each owner has credit that expires, as paying customers do."""
    bench.run(f"""
        select count(*) from generate_series(1, {data.OWNERS}) n,
        weir.add_credits('user:' || n, 10000000000, expires_at => now() + '30 days')""")
    return {"owners": data.OWNERS}


def allowances(bench: Bench, prefix: str, owners: int = data.OWNERS) -> Variables:
    bench.run(f"""select count(*) from generate_series(1, {owners}) n,
                  weir.set_allowance('{prefix}' || n, 10000000000)""")
    return {"owners": owners, "prefix": prefix}


def metered_customers(
    bench: Bench,
    prefix: str = "org:",
    owners: int = data.OWNERS,
    allowance: int = 10**12,
    budget: int = 10**11,
) -> Variables:
    """Each has an allowance of money, and a budget for a team and for one of its keys."""
    bench.run("select weir.configure_money('usd', 'USD', 6)")
    bench.run(f"""
        select count(*) from generate_series(1, {owners}) n, concat('{prefix}', n) owner,
          weir.set_allowance(owner, {allowance}, bucket => 'usd') a,
          weir.set_budget(owner, '{{team:1}}', {5 * budget}, bucket => 'usd') team,
          weir.set_budget(owner, '{{team:1,key:9}}', {budget}, bucket => 'usd') key""")
    return {"owners": owners, "prefix": prefix}


REQUEST = Workload("request", "request", metered_customers)
PLAIN_PAIR = Workload("plain-pair", "pair", _plain, calls=2)
RICH_PAIR = Workload("rich-pair", "pair", _rich, calls=2)
DEDUCTION = Workload("deduction", "deduct", _funded)
METERED = Workload("metered", "metered", _granted)
HOLD_AND_CAPTURE = Workload("hold-and-capture", "hold_and_capture", _granted, calls=2)
TRANSFER = Workload("transfer", "transfer", _funded)
WORKLOADS = [REQUEST, DEDUCTION, METERED, HOLD_AND_CAPTURE, TRANSFER, PLAIN_PAIR, RICH_PAIR]
