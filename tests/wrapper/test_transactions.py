import asyncio
from datetime import timedelta

import psycopg
import pytest
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool, ConnectionPool

import pgweir
from pgweir import AsyncWeir, InvalidArgument, LockTimeout, Weir, WeirError
from tests.support import fail_first


def test_using_never_commits(weir, weir_dsn):
    options = {"row_factory": dict_row, "cursor_factory": psycopg.ClientCursor}
    with psycopg.connect(weir_dsn, **options) as connection:
        assert weir.using(connection).credits("u").add(5).balance == 5
        assert weir.credits("u").balance() == 0
        connection.rollback()
    assert weir.credits("u").balance() == 0


def test_no_answer_depends_on_the_connections_settings(weir, db, weir_clock):
    db.run("""set datestyle = 'German, DMY'; set intervalstyle = 'sql_standard';
              set timezone = 'Asia/Kathmandu'; set search_path = ''""")
    credits = weir.using(db).credits("u")
    credits.add(5)
    ttl = timedelta(days=1, microseconds=1)
    assert credits.hold(1, ttl).expires_at == weir_clock.now() + ttl


@pytest.mark.parametrize("sqlstate", ["40001", "40P01"])
def test_a_call_gets_five_attempts(weir, db, sqlstate):
    fail_first(db, "weir_private.credit_entries", 9, f"raise sqlstate '{sqlstate}'")
    with pytest.raises(psycopg.Error) as caught:
        weir.credits("u").add(5)
    assert caught.value.sqlstate == sqlstate
    assert db.value("select last_value from failures") == 5
    assert weir.credits("u").add(5).balance == 5


def test_in_the_callers_transaction_a_conflict_surfaces(weir, db):
    fail_first(db, "weir_private.credit_entries", 1, "raise sqlstate '40001'")
    with pytest.raises(psycopg.errors.SerializationFailure):
        weir.using(db).credits("u").add(5)


def test_run_starts_again_after_a_real_conflict(weir):
    seen = []

    def double(tx):
        seen.append(tx.credits("u").balance())
        if len(seen) == 1:
            weir.credits("u").add(10)
        return tx.credits("u").add(seen[-1] or 1).balance

    assert weir.run(double, isolation="serializable") == 20
    assert seen == [0, 10]


def test_run_does_not_report_a_swallowed_error_as_success(weir):
    def careless(tx):
        tx.credits("u").add(5)
        with pytest.raises(InvalidArgument):
            tx.credits("u").add(-5)

    with pytest.raises(WeirError, match="nothing was committed"):
        weir.run(careless)
    with pytest.raises(InvalidArgument, match="isolation"):
        weir.run(careless, isolation="serializable; drop table x")


def test_retry_runs_the_callers_own_transaction_again(weir, db):
    def pay():
        with db.transaction():
            return weir.using(db).credits("u").add(5).balance

    fail_first(db, "weir_private.credit_entries", 2, "raise sqlstate '40001'")
    assert pgweir.retry(pay) == 5


def test_retry_repeats_a_coroutine_that_a_lambda_gives(weir_dsn, db):
    async def pay(amount):
        async with await psycopg.AsyncConnection.connect(weir_dsn) as connection:
            return await AsyncWeir(weir_dsn).using(connection).credits("u").add(amount)

    fail_first(db, "weir_private.credit_entries", 2, "raise sqlstate '40001'")
    assert asyncio.run(pgweir.retry(lambda: pay(5))).balance == 5


def test_run_refuses_a_function_that_would_run_after_its_transaction(weir):
    async def pay(tx):
        tx.credits("u").add(5)

    with pytest.raises(InvalidArgument, match=r"pay was never run.*use AsyncWeir"):
        weir.run(pay)


def test_waiting_on_ones_own_transaction_times_out_and_says_so(weir_dsn, db):
    with Weir(weir_dsn, lock_timeout=timedelta(milliseconds=50)) as weir, db.transaction():
        weir.using(db).credits("u").add(5)
        with pytest.raises(LockTimeout, match="your own open transaction"):
            weir.credits("u").add(5)
        with pytest.raises(LockTimeout):
            weir.run(lambda tx: tx.credits("u").add(5))


def test_the_users_own_pool_is_left_open_and_as_it_was(weir_dsn, db):
    with ConnectionPool(weir_dsn, min_size=1, open=True) as pool:
        with Weir(pool) as weir:
            weir.credits("u").add(5)
            weir.run(lambda tx: tx.credits("u").add(5))
        with pool.connection() as connection:
            assert connection.execute("show lock_timeout").fetchone() == ("0",)
    assert db.call("credit_balance", "u") == 10


def test_the_async_client_does_all_the_same(weir_dsn, db):
    async def main():
        async with AsyncConnectionPool(weir_dsn, min_size=1, open=False) as pool:
            weir = AsyncWeir(pool)
            await weir.credits("u").add(1)
            await weir.run(lambda tx: tx.credits("u").add(2), isolation="repeatable read")
            async with pool.connection() as connection:

                async def undone():
                    async with connection.transaction(force_rollback=True):
                        return await weir.using(connection).credits("u").add(4)

                db.run("alter sequence failures restart")
                assert (await pgweir.retry(undone)).balance == 7

    fail_first(db, "weir_private.credit_entries", 1, "raise sqlstate '40001'")
    asyncio.run(main())
    assert db.call("credit_balance", "u") == 3


def test_a_connection_of_the_wrong_kind_is_refused(db):
    with pytest.raises(InvalidArgument, match="cannot use"):
        AsyncWeir().using(db)


@pytest.mark.parametrize("how", ["run", "retry", "middleware"])
def test_a_plain_function_may_raise_stop_iteration(weir, how):
    def work(tx=None):
        return next(iter(()))

    limited = pgweir.Jobs().wrap([pgweir.RateLimited(9, 60)], name="work")(work)
    runs = {"run": lambda: weir.run(work), "retry": lambda: pgweir.retry(work)}
    with pytest.raises(StopIteration):
        runs.get(how, limited)()


@pytest.mark.anyio
async def test_an_error_in_a_transaction_keeps_its_traceback(client):
    def failing(tx):
        raise KeyError

    async with client() as callers:
        with pytest.raises(KeyError) as raised:
            await callers.call(callers.run(failing))
    assert raised.traceback[-1].name == "failing"
