"""Which database a call reaches, and what it finds out about the connection first."""

import asyncio
import subprocess
import sys

import psycopg
import pytest
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from pgweir import AsyncWeir, Change, InvalidArgument, Jobs, SchemaMissing, Weir
from pgweir.schema import latest_version, migrate
from pgweir.testing import new_database
from tests.support import ROOT, Db

PREPARED = "select name from pg_prepared_statements where statement like '%weir.%'"
NOWHERE = "host=/nonexistent dbname=production"
module_jobs = Jobs(NOWHERE)
with pytest.MonkeyPatch.context() as environment:
    environment.setenv("PGWEIR_DSN", NOWHERE)
    module_weir = Weir()


@module_jobs.job
def greet(name):
    pass


def limit(client):
    return client.rate_limit("k", 10, "1 hour")


def prepared_after_calls(weir):
    def work(tx):
        for _ in range(8):
            tx.credits("u").balance()
        return {name for (name,) in tx.connection.execute(PREPARED)}

    for _ in range(8):
        weir.credits("u").balance()
    return weir.run(work)


def test_direct_connections_prepare_under_names_of_their_own(weir_dsn):
    with (
        Weir(weir_dsn, pool_size=1) as one,
        Weir(weir_dsn, pool_size=1) as another,
        ConnectionPool(weir_dsn, min_size=1, open=True) as pool,
    ):
        names = [prepared_after_calls(weir) for weir in (one, another, Weir(pool))]
    assert all(names)
    assert len(set.union(*names)) == sum(map(len, names))


def test_prepare_false_holds_everywhere(weir_dsn):
    with ConnectionPool(weir_dsn, min_size=1, open=True) as pool:
        for database in (weir_dsn, pool):
            with Weir(database, prepare=False) as weir, weir.connect() as connection:
                assert prepared_after_calls(weir) == set()
                assert connection.prepare_threshold is None


def test_side_calls_go_to_the_borrowed_connections_database(weir_cluster, weir_template, weir):
    async def spend(dsn):
        async with await psycopg.AsyncConnection.connect(dsn) as connection:
            await limit(AsyncWeir(NOWHERE).using(connection)).spend()

    with new_database(weir_cluster, weir_template) as name:
        with psycopg.connect(dsn := weir_cluster.dsn(name)) as connection:
            limit(weir.using(connection)).spend()
            connection.rollback()
            asyncio.run(spend(dsn))
            assert limit(weir.using(connection)).spend().remaining == 7
        assert limit(weir).spend().remaining == 9


def test_side_calls_to_the_clients_own_database_are_pooled(weir, db):
    limit(weir.using(db)).spend()
    others = """select pid from pg_stat_activity where datname = current_database()
                and query like '%%spend_rate_limit%%' and pid <> pg_backend_pid()"""
    first = db.value(others)
    limit(weir.using(db)).spend()
    assert db.value(others) == first


@pytest.mark.parametrize("conninfo_is_a_function", [False, True])
def test_side_calls_keep_a_pools_setup(weir_dsn, db, conninfo_is_a_function):
    class Marked(psycopg.Connection):
        pass

    def configure(connection):
        connection.execute(f"set application_name = '{type(connection).__name__}'")
        connection.commit()

    conninfo = (lambda: weir_dsn) if conninfo_is_a_function else weir_dsn
    hooks = {"connection_class": Marked, "configure": configure}
    with ConnectionPool(conninfo, min_size=1, open=True, **hooks) as pool, Weir(pool) as weir:
        with pool.connection() as connection:
            limit(weir.using(connection)).spend()
        marked = """select count(*) from pg_stat_activity
                    where application_name = 'Marked' and datname = current_database()"""
        assert db.value(marked) >= 2
        with weir.connect() as connection:
            assert connection.execute("show application_name").fetchone() == ("Marked",)


def test_module_level_clients_use_the_tests_database(weir):
    greet.enqueue("a")
    asyncio.run(greet.enqueue_async("b"))
    module_weir.credits("u").add(5)
    assert len(weir.list_jobs()) == 2
    assert weir.credits("u").balance() == 5


def test_an_old_schema_is_reported_until_it_is_migrated(old_dsn, old_format):
    with (
        Weir(old_dsn) as own,
        Weir(old_dsn, pool_size=0) as unpooled,
        ConnectionPool(old_dsn, min_size=1, open=True) as pool,
        Db.open(old_dsn) as db,
    ):
        clients = [own, unpooled, Weir(pool), own.using(db)]
        for client in clients:
            assert client.schema_version() == old_format
            for call in (client.credits("u").add, limit(client).spend):
                with pytest.raises(SchemaMissing, match=f"version {old_format}.*`pgweir migrate`"):
                    call(1)
        with pytest.raises(SchemaMissing):
            own.run(lambda tx: tx.credits("u").add(1))
        migrate(old_dsn)
        assert [client.credits("u").add(1).balance for client in clients] == [1, 2, 3, 4]


def test_the_async_client_reports_an_old_schema(old_dsn):
    async def main():
        async with (
            AsyncWeir(old_dsn) as own,
            await own.connect() as connection,
            AsyncConnectionPool(old_dsn, min_size=1, open=False) as pool,
        ):
            for client in (own, AsyncWeir(pool), own.using(connection)):
                with pytest.raises(SchemaMissing, match="`pgweir migrate`"):
                    await client.credits("u").add(1)

    asyncio.run(main())


def test_the_commands_report_an_old_schema(old_dsn, old_format, cli):
    doctor = cli("doctor", "--dsn", old_dsn)
    assert (doctor.returncode, f"schema: version {old_format}" in doctor.stdout) == (1, True)
    worker = cli("worker", "app:jobs", "--dsn", old_dsn, cwd=ROOT / "tests" / "jobs", timeout=60)
    assert worker.returncode
    assert f"needs version {latest_version()}" in worker.stderr


def test_the_version_is_asked_once_on_a_connection(weir, db):
    weir.using(db).credits("u").balance()
    db.run("alter function weir.schema_version rename to gone")
    assert weir.using(db).credits("u").add(1).balance == 1


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_other_encodings(weir_cluster, db, encoding):
    name = f"{db.info.dbname}_other"
    db.run(f"create database {name} template template0 encoding '{encoding}' locale 'C'")
    migrate(dsn := weir_cluster.dsn(name))
    with Weir(dsn) as weir, Db.open(dsn) as connection:
        for client in (weir, weir.using(connection)):
            client.credits("zoë").add(5, "café", metadata={"to": "José"})
            client.modify_credits_batch([Change("zoë", -1)])
            job = client.enqueue("a", {"name": "Zoë"})
            assert {(j.job_id, j.args["name"]) for j in client.list_jobs()} >= {(job.job_id, "Zoë")}
            if encoding == "LATIN1":
                with pytest.raises(InvalidArgument, match="encoding"):
                    client.credits("日本").add(1)
        assert weir.credits("zoë").balance() == 8
    db.run(f"drop database {name} with (force)")


@pytest.mark.parametrize(
    "patch",
    ["import eventlet; eventlet.monkey_patch()", "from gevent import monkey; monkey.patch_all()"],
    ids=["eventlet", "gevent"],
)
def test_green_threads(weir_dsn, patch):
    program = f"""if True:
        {patch}
        import sys, threading, pgweir
        with pgweir.Weir(sys.argv[1], pool_size=2) as weir:
            threads = [threading.Thread(target=weir.credits("u").add, args=[1]) for _ in range(20)]
            [thread.start() for thread in threads]
            [thread.join() for thread in threads]
            with weir.connect() as connection:
                connection.execute('''
                    select pg_terminate_backend(pid, 5000) from pg_stat_activity
                    where datname = current_database() and pid <> pg_backend_pid()''')
            print(weir.credits("u").add(1).balance)
    """
    assert subprocess.check_output([sys.executable, "-c", program, weir_dsn], timeout=90) == b"21\n"
