"""`when_unavailable="serve"` serves when the server cannot be reached, and at no other time."""

import asyncio
import socket
import subprocess
from collections import Counter
from contextlib import closing
from datetime import timedelta

import psycopg
import pytest
from psycopg.conninfo import make_conninfo
from psycopg_pool import AsyncConnectionPool

from pgweir import AsyncWeir, Weir
from pgweir.cluster import Cluster, server_account
from pgweir.contrib.asgi import AdmissionMiddleware, Demand, ticket_of
from pgweir.schema import migrate
from tests.support import needs_program, wait_until


async def app(scope, receive, send):
    ticket_of(scope).used += 3
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": b""})


async def statuses(weir, requests=1, policy="serve"):
    async def send(message):
        seen.update([message["status"]] if "status" in message else [])

    seen, demand = Counter(), Demand(weir.credits("ann"))
    site = AdmissionMiddleware(app, weir=weir, demand=lambda *_: demand, when_unavailable=policy)
    await asyncio.gather(*(site({"type": "http"}, None, send) for _ in range(requests)))
    return seen


def test_a_refused_login_is_no_outage(weir_dsn):
    for wrong in ({"user": "stranger"}, {"dbname": "missing"}):
        weir = AsyncWeir(make_conninfo(weir_dsn, **wrong))
        assert asyncio.run(statuses(weir)) == {503: 1}


def test_a_locked_account_is_no_outage(weir, db):
    weir.credits("ann").add(10)
    with db.transaction():
        db.call("deduct_credits", "ann", 1)
        impatient = AsyncWeir(lock_timeout=timedelta(milliseconds=20))
        assert asyncio.run(statuses(impatient)) == {503: 1}


def test_a_full_pool_is_no_outage(weir_dsn):
    async def main():
        async with (
            AsyncConnectionPool(weir_dsn, min_size=1, timeout=0.05, open=False) as pool,
            pool.connection(timeout=60),
        ):
            return await statuses(AsyncWeir(pool))

    assert asyncio.run(main()) == {503: 1}


def test_a_flood_is_no_outage(weir, monkeypatch):
    monkeypatch.setattr("pgweir.gathering.lines.MAX_WAITING", 20)
    assert asyncio.run(statuses(AsyncWeir(), 100)).keys() == {402, 503}


@pytest.fixture
def pooled_dsn(weir_cluster, db):
    """PgBouncer on loopback, without TLS, for two clients and with one server connection."""
    folder, name = weir_cluster.folder, db.info.dbname
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (config := folder / f"{name}.ini").write_text(f"""
[databases]
{name} = host={folder} port={weir_cluster.port} user=postgres
[pgbouncer]
unix_socket_dir = {folder}
listen_addr = 127.0.0.1
listen_port = {port}
auth_type = any
pool_mode = transaction
default_pool_size = 1
max_client_conn = 2
query_wait_timeout = 0.1
""")
    config.chmod(0o644)
    command = [needs_program("pgbouncer"), "--quiet", config]
    with subprocess.Popen(command, cwd=folder, **server_account()) as bouncer:
        try:
            wait_until((folder / f".s.PGSQL.{port}").exists)
            yield f"host=127.0.0.1 port={port} user=postgres dbname={name}"
        finally:
            bouncer.terminate()


def test_a_full_pooler_is_no_outage(pooled_dsn):
    with psycopg.connect(pooled_dsn) as busy:
        busy.execute("select")
        assert asyncio.run(statuses(AsyncWeir(pooled_dsn, attempts=1))) == {503: 1}
        with closing(psycopg.connect(pooled_dsn)):
            assert asyncio.run(statuses(AsyncWeir(pooled_dsn))) == {503: 1}


def test_failed_tls_is_no_outage(pooled_dsn):
    assert asyncio.run(statuses(AsyncWeir(f"{pooled_dsn} sslmode=require"))) == {503: 1}


def test_a_silent_host_is_an_outage():
    async def main(port):
        weir = AsyncWeir(f"host=127.0.0.1 port={port} connect_timeout=2", pool_size=0, attempts=1)
        site = AdmissionMiddleware(
            returning, weir=weir, demand=lambda *_: Demand(), when_unavailable="serve"
        )
        await asyncio.gather(*(site({"type": "http"}, None, None) for _ in range(3)))

    async def returning(scope, receive, send):
        served.append(ticket_of(scope))

    served = []
    with socket.create_server(("127.0.0.1", 0)) as silent:
        asyncio.run(main(silent.getsockname()[1]))
    assert len(served) == 3


@pytest.mark.slow
def test_a_full_server_refuses_and_a_stopped_one_bills_later():
    async def in_an_outage():
        async with AsyncWeir(cluster.dsn()) as weir:
            assert await statuses(weir, policy="refuse") == {503: 1}
            assert await statuses(weir, 5) == {200: 5}
            await asyncio.to_thread(cluster.start)

    settings = {"max_connections": "4", "superuser_reserved_connections": "0", "fsync": "off"}
    with Cluster(settings) as cluster:
        migrate(cluster.dsn())
        with Weir(cluster.dsn(), pool_size=0) as weir:
            weir.credits("ann").add(100)
            with weir.connect(), weir.connect(), weir.connect(), weir.connect():
                assert asyncio.run(statuses(AsyncWeir(cluster.dsn()))) == {503: 1}
            cluster.stop()
            asyncio.run(in_an_outage())
            assert weir.credits("ann").balance() == 85
