"""Counts a call's remote commands and each node's CPU time on Citus: `python -m bench.citus`."""

import signal
from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any

import click
import psycopg

from bench.release import postmaster
from pgweir.cli.output import print_table
from pgweir.cluster import Cluster
from pgweir.db.dsn import connect
from pgweir.schema import distribute, migrate
from scripts.citus_nodes import form_cluster, has_citus, start_nodes

_SETTINGS = {
    "autovacuum": "off",
    "citus.distributed_deadlock_detection_factor": "-1",
    "citus.shard_count": "8",
}
_FUND = """
    select weir.define_plan('{
      "name": "pro", "allowances": {"tokens": {"amount": 1000000000}},
      "budgets": [{"bucket": "tokens", "each": "team:", "max": 1000000000},
                  {"bucket": "tokens", "each": "key:", "max": 1000000000, "every": "1 day"}],
      "rates": {"requests": {"max_hits": 1000000, "per": "1 minute", "each": "key:"},
                "tokens": {"max_hits": 1000000000, "per": "1 minute"}},
      "slots": {"streams": {"max": 4}}}');
    select count(*) from generate_series(1, 400) n, weir.subscribe('user:' || n, 'pro') subscribed,
      weir.add_credits('user:' || n, 10000000000) lasting,
      weir.add_credits('user:' || n, 10000000000, bucket => 'plan', expires_at => '2999-01-01') g"""
_CALLS = {
    "Balance": "select weir.credit_balance(%s)",
    "Rate limit hit": "select * from weir.spend_rate_limit(%s, 1000000, '1 second')",
    "Plain deduction": "select * from weir.deduct_credits(%s, 1)",
    "Deduction with a key, from a grant": """select * from weir.deduct_credits(
        %s, 7, bucket => 'plan', idempotency_key => gen_random_uuid()::text)""",
    "A request under a named plan": """select * from weir.admit(jsonb_build_object(
          'credits', jsonb_build_object(
            'owner', %s::text, 'amount', 50, 'bucket', 'tokens',
            'spender', '["team:1", "key:1"]'::jsonb),
          'costs', '{"tokens": 50}'::jsonb)) admitted,
        weir.settle_admission(admitted.ticket, 7, '{"tokens": 7}')""",
    "100 deductions in one `run_calls`": """select * from weir.run_calls(to_jsonb(array_fill(
        jsonb_build_object('call', 'try_deduct_credits', 'owner', %s::text, 'amount', 1),
        '{100}')))""",
}


def _cpu_seconds(node: Cluster) -> float:
    server = postmaster(node)
    return float(sum(sum(process.cpu_times()[:4]) for process in [server, *server.children()]))


def _repeat(db: psycopg.Connection[Any], call: str, keys: list[str], times: int) -> None:
    for key in islice(cycle(keys), times):
        db.execute(call.encode(), [key], prepare=True)


def _cpu_of_call(
    entry: Cluster, nodes: Sequence[Cluster], call: str, keys: list[str], times: int
) -> list[int]:
    """The microseconds that each node spends on one call that is sent to `entry`."""
    with connect(entry.dsn()) as db:
        _repeat(db, call, keys, len(keys))
        before = [_cpu_seconds(node) for node in nodes]
        _repeat(db, call, keys, times)
        return [
            round(1e6 * (_cpu_seconds(node) - start) / times)
            for node, start in zip(nodes, before, strict=True)
        ]


def _remote_commands(entry: Cluster, call: str, key: str) -> int:
    notices: list[str] = []
    with connect(entry.dsn()) as db:
        db.add_notice_handler(lambda notice: notices.append(notice.message_primary or ""))
        db.execute("set citus.log_remote_commands = on")
        db.execute(call.encode(), [key])
    return sum(notice.startswith("issuing") for notice in notices)


def _prepare(plain: Cluster, nodes: Sequence[Cluster]) -> list[str]:
    """Fills both sides alike, and returns the owners that the first worker holds."""
    for server in (plain, nodes[0]):
        migrate(server.dsn())
        with connect(server.dsn()) as db:
            db.execute(_FUND)
    distribute(nodes[0].dsn())
    with connect(nodes[0].dsn()) as db:
        owners = db.execute(
            "select owner from weir_private.credit_owners where (weir.node_of(owner)).port = %s",
            [nodes[1].port],
        )
        return [owner for (owner,) in owners]


@click.command()
@click.option("--calls", "times", type=click.IntRange(min=100), default=3000, show_default=True)
def main(times: int) -> None:
    """Sends each call to one plain server, to a coordinator, and to the worker that has its key.

    Times are microseconds of CPU. Needs Linux, and a PostgreSQL that has Citus.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if not has_citus():
        raise click.ClickException(
            "this PostgreSQL has no Citus; set PGWEIR_PG_BIN to one that has"
        )
    rows: list[list[object]] = []
    with Cluster(_SETTINGS) as plain, start_nodes(_SETTINGS) as nodes:
        form_cluster(nodes, "postgres")
        keys = _prepare(plain, nodes)
        for name, call in _CALLS.items():
            (alone,) = _cpu_of_call(plain, [plain], call, keys, times)
            for place, entry in {"coordinator": nodes[0], "its worker": nodes[1]}.items():
                commands = _remote_commands(entry, call, keys[0])
                spent = _cpu_of_call(entry, nodes, call, keys, times)
                rows.append([name, place, commands, *spent, alone])
    print_table(
        ["call", "sent to", "commands", "coordinator", "its worker", "other", "one server"], rows
    )


if __name__ == "__main__":
    main()
