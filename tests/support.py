"""Helpers for testing SQL through SQL, and for racing real connections."""

import json
import os
import random
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import psycopg
import pytest
from psycopg.rows import namedtuple_row
from psycopg.types.json import Jsonb

from pgweir import is_conflict
from pgweir.db.options import ISOLATION_LEVELS

ROOT = Path(__file__).parent.parent
MICROSECOND = timedelta(microseconds=1)
every_isolation = pytest.mark.parametrize("isolation", ISOLATION_LEVELS)


def first_always(count, cases):
    """Parameters of a costly test, of which all but the first `count` are in the thorough tier."""
    rest = [case if isinstance(case, tuple) else (case,) for case in cases[count:]]
    return [*cases[:count], *(pytest.param(*case, marks=pytest.mark.thorough) for case in rest)]


class Db(psycopg.Connection):
    """An autocommit connection with named rows. Dicts among the arguments are sent as jsonb."""

    @classmethod
    def open(cls, dsn, isolation=None, **options):
        db = cls.connect(dsn, autocommit=True, row_factory=namedtuple_row, **options)
        if isolation:
            db.value("select set_config('default_transaction_isolation', %s, false)", isolation)
        return db

    def run(self, sql, *arguments):
        adapted = [Jsonb(value) if isinstance(value, dict) else value for value in arguments]
        return self.execute(sql, adapted or None)

    def rows(self, sql, *arguments):
        return self.run(sql, *arguments).fetchall()

    def row(self, sql, *arguments):
        (row,) = self.rows(sql, *arguments)
        return row

    def value(self, sql, *arguments):
        return self.row(sql, *arguments)[0]

    def column(self, sql, *arguments):
        return [row[0] for row in self.rows(sql, *arguments)]

    def call_rows(self, function, /, *arguments, **named):
        slots = ["%s"] * len(arguments) + [f'"{name}" => %s' for name in named]
        sql = f"select * from weir.{function}({', '.join(slots)})"
        return self.rows(sql, *arguments, *named.values())

    def call(self, function, /, *arguments, **named):
        """The row that `weir.<function>` returns, or its value if it has one column."""
        (row,) = self.call_rows(function, *arguments, **named)
        return row[0] if len(row) == 1 else row


@contextmanager
def raises(sqlstate, code=None):
    """Expects a server error. Afterwards the yielded object has its `message` and `detail`."""
    seen = SimpleNamespace()
    with pytest.raises(psycopg.Error) as caught:
        yield seen
    assert caught.value.sqlstate == sqlstate, caught.value
    seen.message = caught.value.diag.message_primary
    if code:
        seen.detail = json.loads(caught.value.diag.message_detail)
        assert seen.detail["code"] == code, caught.value


def race(dsn, count, work, isolation=None):
    """Runs `work(db, index)` on `count` connections at once. Conflicts are retried."""
    start = threading.Barrier(count, timeout=60)

    def racer(index):
        with Db.open(dsn, isolation) as db:
            start.wait()
            for _ in range(500):
                try:
                    return work(db, index)
                except psycopg.Error as error:
                    if not is_conflict(error):
                        raise
                    time.sleep(random.uniform(0, 0.01))
        raise AssertionError("still in conflict after 500 attempts")

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(racer, range(count)))


def wait_until(condition, seconds=120):
    """Polls for something that another thread or process is about to do.

    The limit only ends a test that would hang, so it is far above what a busy machine needs.
    """
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)
    return result


def waiters_for(db, holder):
    """How many wait for the locks of the connection `holder`, here or on a worker of Citus."""
    query = "select count(*) from pg_stat_activity where %s = any (pg_blocking_pids(pid))"
    if db.value("select to_regclass('citus_lock_waits')"):
        query = """select count(*) from citus_internal.global_blocked_processes()
                   where blocking_global_pid
                     = citus_calculate_gpid(citus_coordinator_nodeid(), %s)"""
    return db.value(query, holder.info.backend_pid)


def collide(dsn, first, second, isolation=None):
    """Makes the worst interleaving happen, where `race` only makes it likely.

    `first(db)` runs in an open transaction. `second(db)` starts, and must be seen waiting for a
    lock; then the first commits. Returns both results, with the second retried after a conflict.
    """
    with (
        ThreadPoolExecutor(1) as pool,
        Db.open(dsn, isolation) as rival,
        Db.open(dsn, isolation) as holder,
        Db.open(dsn) as watcher,
    ):
        with holder.transaction():
            first_result = first(holder)
            waiter = pool.submit(second, rival)
            wait_until(lambda: waiter.done() or waiters_for(watcher, holder))
            assert not waiter.done(), f"the rival did not wait, and got {waiter.result()}"
        if waiter.exception() and is_conflict(waiter.exception()):
            return first_result, second(rival)
        return first_result, waiter.result()


def fail_first(db, table, times, statement):
    """Makes the first inserts into a table run this PL/pgSQL. Sequence `failures` counts tries."""
    db.run(f"""
        create sequence failures;
        create function fail_first() returns trigger language plpgsql as $$
        begin
          if nextval('public.failures') <= {times} then {statement}; end if;
          return null;
        end $$;
        create trigger fail_first after insert on {table}
        for each row execute function fail_first()""")


def needs_program(name):
    """The program's path. Without it the test is skipped, except in CI, which installs it."""
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


def psql(cluster, dsn, *arguments, **options):
    """Runs a script, from a file or the `input` bytes, as one transaction."""
    command = [cluster.binaries / "psql", "-qX1", "-vON_ERROR_STOP=1", *(arguments or ["-f-"]), dsn]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **options)


def schema_dump(cluster, dsn, *options):
    """All but yoyo's own tables, which other tools do not make."""
    command = [cluster.binaries / "pg_dump", "-s", "-Nweir_migrations", *options, dsn]
    lines = subprocess.check_output(command, text=True).splitlines()
    return [line for line in lines if not line.startswith(("\\restrict", "\\unrestrict"))]
