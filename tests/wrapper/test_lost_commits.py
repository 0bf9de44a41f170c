"""A backend can be ended between its answer to COMMIT and its word that it is ready for more."""

import asyncio
import select
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from psycopg.conninfo import make_conninfo
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from pgweir import AsyncWeir, OutcomeUnknown, Weir

COMMITTED, READY = b"COMMIT\0", b"Z\0\0\0\5I"
END_BACKEND = """select pg_terminate_backend(pid) from pg_stat_activity
                 where datname = current_database() and application_name = 'relayed'"""


def relay(listener, server_path, db):
    """Carries one connection, and ends its backend just after it has committed an entry."""
    with listener.accept()[0] as client, socket.socket(socket.AF_UNIX) as server:
        listener.close()
        server.connect(server_path)
        while data := (source := select.select([client, server], [], [])[0][0]).recv(1 << 16):
            if data.endswith(COMMITTED + READY) and db.rows("select from weir.credit_entries"):
                data = data.removesuffix(READY)
                db.run(END_BACKEND)
            (client if source is server else server).sendall(data)


@pytest.fixture
def relayed_dsn(weir_cluster, weir_dsn, connect):
    folder = weir_cluster.folder
    path = folder / ".s.PGSQL.6433"
    with ThreadPoolExecutor(1) as thread, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen()
        listener.settimeout(120)
        thread.submit(relay, listener, str(folder / f".s.PGSQL.{weir_cluster.port}"), connect())
        yield make_conninfo(weir_dsn, port=6433, application_name="relayed")
    path.unlink()


def add(client):
    return client.credits("u").add(5)


WAYS = {"call": add, "run": lambda weir: weir.run(add)}


@pytest.mark.parametrize("way", WAYS)
def test_the_outcome_is_unknown(relayed_dsn, db, way):
    with ConnectionPool(relayed_dsn, min_size=1, open=True) as pool, pytest.raises(OutcomeUnknown):
        WAYS[way](Weir(pool))
    assert db.column("select amount from weir.credit_entries") == [5]


@pytest.mark.parametrize("way", WAYS)
def test_the_outcome_is_unknown_under_asyncio(relayed_dsn, db, way):
    async def main():
        async with AsyncConnectionPool(relayed_dsn, min_size=1, open=False) as pool:
            await WAYS[way](AsyncWeir(pool))

    with pytest.raises(OutcomeUnknown):
        asyncio.run(main())
    assert db.column("select amount from weir.credit_entries") == [5]
