import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from psycopg_pool import ConnectionPool

from pgweir import AsyncWeir, OutcomeUnknown, Unavailable, Weir
from pgweir.cluster import Cluster
from pgweir.schema import migrate
from tests.support import fail_first, wait_until

HANG_UP = "perform pg_terminate_backend(pg_backend_pid()), pg_sleep(5)"


def test_a_lost_connection_is_retried_only_with_a_key(weir, db):
    fail_first(db, "weir_private.credit_entries", 2, HANG_UP)
    with pytest.raises(OutcomeUnknown):
        weir.credits("u").add(5)
    assert weir.credits("u").add(5, idempotency_key="k").balance == 5


def test_the_pool_survives_a_server_restart():
    with Cluster() as cluster, Weir(cluster.dsn()) as weir, ThreadPoolExecutor(8) as threads:
        migrate(cluster.dsn())
        list(threads.map(lambda _: weir.credits("u").add(1), range(80)))
        cluster.stop()
        cluster.start()
        assert [weir.credits("u").add(1).balance for _ in range(10)] == list(range(81, 91))


def test_a_call_outlasts_a_short_outage(relay, caplog):
    with Weir(relay.dsn) as weir, ThreadPoolExecutor(1) as threads:
        weir.credits("u").add(1)
        relay.go_away()
        waiting = threads.submit(weir.credits("u").balance)
        wait_until(lambda: "error connecting" in caplog.text)
        relay.is_away = False
        assert waiting.result() == 1


def test_an_async_client_leaves_no_connection_behind_a_finished_loop(weir_dsn, db):
    weir = AsyncWeir(weir_dsn)
    assert [asyncio.run(weir.credits("u").add(1)).balance for _ in range(3)] == [1, 2, 3]
    connections = "select count(*) from pg_stat_activity where datname = current_database()"
    wait_until(lambda: db.value(connections) == 1)


def test_the_async_pool_replaces_dead_connections(weir_dsn, db):
    async def main():
        async with AsyncWeir(weir_dsn) as weir:
            await asyncio.gather(*(weir.credits("u").add(1) for _ in range(20)))
            db.run("""select pg_terminate_backend(pid, 5000) from pg_stat_activity
                      where datname = current_database() and pid <> pg_backend_pid()""")
            return (await weir.credits("u").add(1)).balance

    assert asyncio.run(main()) == 21


def test_a_dead_connections_replacement_is_checked_too(weir_dsn, db):
    def end_the_first_two(connection):
        made.append(connection.info.backend_pid)
        if len(made) <= 2:
            db.run("select pg_terminate_backend(%s, 5000)", made[-1])

    made = []
    with ConnectionPool(weir_dsn, min_size=1, configure=end_the_first_two, open=True) as pool:
        assert Weir(pool).credits("u").add(1).balance == 1


def test_a_forked_child_gets_connections_of_its_own(weir_dsn):
    program = """if True:
        import os, sys, pgweir
        weir = pgweir.Weir(sys.argv[1], pool_size=1)
        def backend():
            return weir.run(lambda tx: tx.connection.info.backend_pid)
        first = backend()
        if os.fork() == 0:
            with weir:
                shared = backend() == first
            sys.exit(shared)
        print(os.wait()[1], backend() == first)
        weir.close()
    """
    assert subprocess.check_output([sys.executable, "-c", program, weir_dsn]) == b"0 True\n"


def test_a_server_that_is_not_there_is_reported_with_its_cause(tmp_path):
    with pytest.raises(Unavailable, match="No such file"):
        Weir(f"host={tmp_path.parent}").schema_version()
