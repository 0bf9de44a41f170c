"""Everything through PgBouncer in transaction mode, with fewer servers than clients."""

import asyncio
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import anyio
import psycopg
import pytest
from psycopg_pool import ConnectionPool
from sqlalchemy import NullPool, create_engine

from pgweir import AsyncWeir, Refused, Unavailable, Weir
from pgweir.cluster import server_account
from pgweir.schema import migrate
from tests.jobs.support import enqueue, statuses
from tests.listings import quota
from tests.support import Db, needs_program, wait_until


@pytest.fixture
def pooled_dsn(weir_cluster, db):
    folder, name = weir_cluster.folder, db.info.dbname
    (config := folder / f"{name}.ini").write_text(f"""
[databases]
{name} = host={folder} port={weir_cluster.port} user=postgres
[pgbouncer]
unix_socket_dir = {folder}
listen_port = 6432
auth_type = any
pool_mode = transaction
default_pool_size = 6
server_round_robin = 1
logfile = {folder}/{name}.log
""")
    config.chmod(0o644)
    command = [needs_program("pgbouncer"), "--quiet", config]
    with subprocess.Popen(command, cwd=folder, **server_account()) as bouncer:
        try:
            wait_until((folder / ".s.PGSQL.6432").exists)
            yield f"host={folder} port=6432 user=postgres dbname={name}"
        finally:
            bouncer.terminate()


def test_credits_lifecycles_and_limits(pooled_dsn, listings):
    def admitted(attempt):
        def once(key):
            with suppress(Refused):
                return attempt(key)
            return None

        with ThreadPoolExecutor(5) as threads:
            return sum(result is not None for result in threads.map(once, range(30)))

    rate = {"rate_limits": [{"max_hits": 99, "per": "1 hour", "scope": "actor"}]}
    listings.define(active=quota(5, "user_id"), publish=rate)
    listings.add(*range(30))
    with Weir(pooled_dsn) as weir:
        weir.credits("u").add(100)
        assert admitted(lambda _: weir.credits("u").deduct(10)) == 10
        assert (
            admitted(lambda key: weir.lifecycle("listing").subject(key).apply("publish", actor="a"))
            == 5
        )
        assert admitted(lambda _: weir.rate_limit("k", 7, "1 hour", durable=False).spend()) == 7
        assert admitted(lambda _: weir.lease("k", "1 hour", 3).acquire()) == 3

    with Db.open(pooled_dsn, prepare_threshold=None) as next_client:
        settings = "select current_setting('lock_timeout') a, current_setting('synchronous_commit')"
        assert {next_client.row(settings) for _ in range(12)} == {("0", "on")}


def test_the_worker(pooled_dsn, db, worker):
    enqueue(db, "pooled", [{"n": n, "slots": 1} for n in range(20)])
    options = "--until-empty", "--processes", 2
    assert worker(*options, dsn=pooled_dsn).wait(60) == 0
    assert statuses(db) == {"completed": 20}
    assert left_on_servers(pooled_dsn) == {0}


def left_on_servers(dsn):
    """How many prepared statements and LISTENs each of the pooler's connections has."""
    left = """select (select count(*) from pg_prepared_statements)
                   + (select count(*) from pg_listening_channels())"""
    with Db.open(dsn, prepare_threshold=None) as client:
        return {client.value(left) for _ in range(12)}


@pytest.mark.parametrize("way", ["own", "pool", "borrowed", "connect", "sqlalchemy"])
def test_two_clients_never_run_each_others_statements(pooled_dsn, db, way):
    def client():
        if way == "pool":
            return Weir(stack.enter_context(ConnectionPool(pooled_dsn, min_size=1, open=True)))
        weir = stack.enter_context(Weir(pooled_dsn))
        if way == "own":
            return weir
        engine = create_engine(
            "postgresql+psycopg://",
            creator=lambda: psycopg.connect(pooled_dsn),
            isolation_level="AUTOCOMMIT",
            poolclass=NullPool,
        )
        connect = {"borrowed": lambda: Db.open(pooled_dsn), "connect": weir.connect}
        return weir.using(stack.enter_context(connect.get(way, engine.connect)()))

    db.call("add_credits", "payer", 1000)
    with ExitStack() as stack:
        payee, payer = client().credits("payee"), client().credits("payer")
        for _ in range(10):
            payee.add(100)
            payer.deduct(100)
        assert (payee.balance(), payer.balance()) == (1000, 0)
    assert left_on_servers(pooled_dsn) == {0}


def test_the_async_client(pooled_dsn):
    async def main():
        async with AsyncWeir(pooled_dsn) as weir, await weir.connect() as connection:
            for _ in range(10):
                await weir.credits("u").add(1)
                await weir.using(connection).credits("u").add(1)
                await connection.execute("select 'SQL of your own'")
            return await weir.credits("u").balance()

    assert asyncio.run(main()) == 20
    assert left_on_servers(pooled_dsn) == {0}


def test_migrating_leaves_nothing_on_the_poolers_connections(pooled_dsn, db):
    db.run("drop schema weir, weir_caller, weir_private cascade")
    assert migrate(pooled_dsn)
    assert db.rows("select from pg_locks where locktype = 'advisory'") == []
    changed = "select name from pg_settings where source = 'session' and name <> 'application_name'"
    with Db.open(pooled_dsn, prepare_threshold=None) as next_client:
        assert [name for _ in range(12) for name in next_client.column(changed)] == []


def test_a_pooler_that_cannot_reach_its_server_is_unavailable(pooled_dsn, weir_cluster, db):
    async def call_async():
        async with AsyncWeir(pooled_dsn) as weir:
            await weir.credits("u").add(1)

    # Once it has reached the server, the pooler lets clients in, and fails their first statement.
    name = db.info.dbname
    log = weir_cluster.folder / f"{name}.log"
    with closing(Db.open(pooled_dsn)) as waiting, Db.open(weir_cluster.dsn()) as admin:
        admin.run(f"alter database {name} allow_connections false")
        admin.run(f"""select pg_terminate_backend(pid, 60000) from pg_stat_activity
                      where datname = '{name}'""")
        wait_until(lambda: "closing because" in log.read_text())
        waiting.pgconn.send_query(b"select")
        wait_until(lambda: "not currently accepting" in log.read_text())

        for pool_size in (0, 1):
            with Weir(pooled_dsn, pool_size=pool_size) as weir, pytest.raises(Unavailable):
                weir.credits("u").add(1)
        with pytest.raises(Unavailable):
            asyncio.run(call_async())


def test_request_timeouts_do_not_crash_the_pooler(pooled_dsn):
    async def impatient(limit):
        for step in range(40):
            with anyio.move_on_after(step / 8000):
                await limit.spend()

    async def main():
        async with AsyncWeir(pooled_dsn, pool_size=4) as weir:
            limit = weir.rate_limit("k", 10**6, "1 hour")
            await limit.spend()
            await asyncio.gather(*(impatient(limit) for _ in range(6)))
            assert await limit.spend()

    asyncio.run(main())
