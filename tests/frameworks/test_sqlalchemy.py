import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal

import pytest
from alembic.migration import MigrationContext
from alembic.operations import Operations
from sqlalchemy import NullPool, create_engine, event, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import (
    AsyncSession,
    async_scoped_session,
    async_sessionmaker,
    create_async_engine,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

import pgweir
from pgweir import (
    AsyncWeir,
    Change,
    InsufficientCredits,
    InvalidArgument,
    SchemaMissing,
    TransitionDenied,
)
from pgweir.contrib.sqlalchemy import install
from pgweir.schema import migrate
from tests.support import fail_first, schema_dump, wait_until

pytestmark = pytest.mark.quick


class Base(DeclarativeBase):
    pass


class Listing(Base):
    __tablename__ = "listings"
    id: Mapped[int] = mapped_column(primary_key=True)
    status: Mapped[str | None]


def engine(dsn, driver="psycopg", create=create_engine):
    return create(dsn.replace("postgresql", f"postgresql+{driver}", 1), poolclass=NullPool)


@pytest.mark.parametrize("kind", ["connection", "session"])
def test_commit_rollback_and_savepoints(weir, weir_dsn, kind):
    with (
        engine(weir_dsn).connect() if kind == "connection" else Session(engine(weir_dsn)) as target
    ):
        credits = weir.using(target).credits("u")
        credits.add(1)  # before the transaction has begun
        target.commit()
        credits.add(2)
        target.rollback()
        credits.add(4)
        savepoint = target.begin_nested()
        credits.add(8)
        savepoint.rollback()
        with pytest.raises(InsufficientCredits):
            credits.deduct(100)
        with pytest.raises(InvalidArgument, match="must be positive"), target.begin_nested():
            credits.deduct(-1)
        assert weir.credits("u").balance() == 1
        target.commit()
    assert weir.credits("u").balance() == 5


def test_a_row_that_was_only_added_is_a_subject(listings, weir, weir_dsn):
    listings.define()
    with Session(engine(weir_dsn)) as session, session.begin():
        session.add(Listing(id=1))
        weir.using(session).lifecycle("listing").subject(1).apply("publish")
    assert listings.states() == ["active"]


def test_a_session_is_flushed_even_without_autoflush(listings, weir, weir_dsn):
    listings.define()
    with Session(engine(weir_dsn), autoflush=False) as session, session.begin():
        session.add(Listing(id=1))
        weir.using(session).lifecycle("listing").subject(1).apply("publish")
    assert listings.states() == ["active"]


def test_a_call_from_a_flush_event(listings, weir, weir_dsn):
    with Session(engine(weir_dsn)) as session, session.begin():
        event.listen(session, "before_flush", lambda *_: weir.using(session).credits("u").add(1))
        session.add(Listing(id=1))
    assert weir.credits("u").balance() == 1


def test_a_session_with_binds(weir, weir_dsn, empty_dsn):
    with Session(binds={Base: engine(weir_dsn)}) as session:
        weir.using(session).rate_limit("k", 5, "1 hour").spend()
        with session.begin():
            weir.using(session).credits("u").add(5)
    assert weir.credits("u").balance() == 5
    with (
        Session(binds={Base: engine(weir_dsn), Listing: engine(empty_dsn)}) as session,
        pytest.raises(InvalidArgument, match="bound to 2 PostgreSQL databases"),
    ):
        weir.using(session).credits("u").add(5)


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_an_async_scoped_session_and_its_side_calls(weir, weir_dsn, empty_dsn, driver):
    async def main():
        sessions = async_sessionmaker(engine(weir_dsn, driver, create_async_engine))
        session = async_scoped_session(sessions, asyncio.current_task)
        tx = AsyncWeir(empty_dsn).using(session)
        await tx.credits("u").add(5)
        await tx.rate_limit("k", 5, "1 hour").spend()
        await session.commit()
        await session.remove()

    asyncio.run(main())
    assert weir.credits("u").balance() == 5
    assert weir.rate_limit("k", 5, "1 hour").spend().remaining == 3


@pytest.mark.parametrize("driver", ["plain", "psycopg", "asyncpg"])
def test_in_autocommit_the_loser_of_a_race_spends_no_hits(listings, weir, weir_dsn, db, driver):
    def publish(client):
        return client.lifecycle("listing").subject(1).apply("publish", actor="a")

    async def publish_async():
        source = engine(weir_dsn, driver, create_async_engine)
        async with (
            AsyncWeir(weir_dsn) as client,
            source.execution_options(isolation_level="AUTOCOMMIT").connect() as connection,
        ):
            return await publish(client.using(connection))

    def racer():
        with suppress(TransitionDenied):
            if driver != "plain":
                return asyncio.run(publish_async())
            with engine(weir_dsn).execution_options(isolation_level="AUTOCOMMIT").connect() as c:
                return publish(weir.using(c))
        return None

    rate = {"rate_limits": [{"max_hits": 3, "per": "1 day", "scope": "actor"}]}
    listings.define(publish=rate)
    listings.add(1, 2, 3)
    weir.lifecycle("listing").subject(2).apply("publish", actor="a")
    with ThreadPoolExecutor(2) as threads:
        with weir.connect() as holder, holder.transaction():
            holder.execute("lock table weir_private.rate_buckets in exclusive mode")
            racers = [threads.submit(racer) for _ in range(2)]
            wait_until(lambda: db.value("select count(*) from pg_locks where not granted") >= 2)
        assert sum(racer.result() is not None for racer in racers) == 1
    assert weir.lifecycle("listing").subject(3).apply("publish", actor="a").ok


def test_retry_sees_a_conflict_through_sqlalchemy(weir, weir_dsn, db):
    def pay():
        with Session(engine(weir_dsn)) as session, session.begin():
            return weir.using(session).credits("u").add(5).balance

    fail_first(db, "weir_private.credit_entries", 2, "raise sqlstate '40001'")
    assert pgweir.retry(pay) == 5


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
@pytest.mark.parametrize("kind", ["connection", "session"])
def test_async(weir_dsn, db, listings, weir_clock, driver, kind):
    async def work():
        source = engine(weir_dsn, driver, create_async_engine)
        target = source.connect() if kind == "connection" else AsyncSession(source)
        async with AsyncWeir(weir_dsn) as weir, target, target.begin():
            tx = weir.using(target)
            expiry = weir_clock.now() + timedelta(days=1)
            await tx.credits("u").add(100, metadata={"a": "%s :b"}, expires_at=expiry)
            with suppress(InvalidArgument):
                async with target.begin_nested():
                    await tx.credits("u").add(1000)
                    await tx.credits("u").add(2**63)
            async with tx.credits("u").hold(50, "1 hour") as hold:
                hold.used = 30
            await tx.money("u", "USD", "cash").add(Decimal("0.93"))
            await tx.modify_credits_batch([Change("u", -1)])
            await tx.lifecycle("listing").subject(1).apply("publish", expected_version=0)
            await tx.enqueue("a", {"n": 1}, priority=2, backoff="1 second")
            assert (await tx.list_jobs())[0].args == {"n": 1}
            return await tx.credits("u").total(["default"])

    listings.define(publish={"rate_limits": [{"max_hits": 1, "per": "1 day", "scope": "subject"}]})
    listings.add(1)
    db.call("configure_money", "cash", "USD", 2)
    fail_first(db, "weir_private.jobs", 1, "raise sqlstate '40001'")
    assert asyncio.run(pgweir.retry(work)) == db.call("credit_balance", "u") == 69


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_installing_from_alembic(weir_cluster, weir_dsn, empty_dsn, driver):
    def upgrade(connection):
        Operations(MigrationContext.configure(connection)).execute(install())

    async def main():
        async with engine(empty_dsn, driver, create_async_engine).connect() as connection:
            with pytest.raises(SchemaMissing):
                await AsyncWeir().using(connection).schema_version()
            await connection.rollback()
            for _ in range(2):
                await connection.run_sync(upgrade)
            await connection.commit()

    asyncio.run(main())
    assert migrate(empty_dsn) == []
    assert schema_dump(weir_cluster, empty_dsn) == schema_dump(weir_cluster, weir_dsn)


def test_renewing_a_hold_never_touches_the_blocks_session(weir, weir_dsn, db):
    weir.credits("u").add(10)
    held, threads = weir.credits("u").hold(5, "1 s", idempotency_key="k"), set()

    class Watched(Session):
        def connection(self, *arguments, **options):
            threads.add(threading.current_thread())
            return super().connection(*arguments, **options)

    with (
        Watched(engine(weir_dsn).execution_options(isolation_level="AUTOCOMMIT")) as session,
        weir.using(session).credits("u").hold(5, "1 s", idempotency_key="k") as hold,
    ):
        claimed_until = hold.expires_at
        wait_until(lambda: hold.expires_at > claimed_until)
    assert (hold.hold_id, threads) == (held.hold_id, {threading.current_thread()})


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
@pytest.mark.parametrize("how", ["statement", "flush"])
def test_a_hold_block_does_not_hide_the_error_that_aborted_it(weir, weir_dsn, driver, how):
    async def main():
        session = AsyncSession(engine(weir_dsn, driver, create_async_engine))
        async with AsyncWeir(weir_dsn) as client, session:
            credits = client.using(session).credits("u")
            async with session.begin(), credits.hold(5):
                if how == "flush":
                    session.add(Listing(id=1))
                    await session.flush()
                await session.execute(text("select from listings"))

    weir.credits("u").add(10)
    with pytest.raises(DBAPIError, match='"listings" does not exist'):
        asyncio.run(main())
