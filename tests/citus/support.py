"""A coordinator and two workers for the tests, if the server has Citus."""

import re
import secrets
from contextlib import ExitStack, contextmanager, suppress
from itertools import count

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from pgweir.schema import distribute, migrate
from pgweir.testing import Clock
from scripts.citus_nodes import form_cluster, has_citus, start_nodes
from tests.support import Db, wait_until

needs_citus = pytest.mark.skipif(not has_citus(), reason="this PostgreSQL has no Citus")

SETTINGS = {
    "fsync": "off",
    "full_page_writes": "off",
    "wal_level": "logical",
    "max_connections": "400",
    "citus.shard_count": "4",
    "citus.log_remote_commands": "on",
    "log_min_messages": "notice",
    "log_line_prefix": "%m %p %a ",
    "client_min_messages": "warning",
    "citus.recover_2pc_interval": "1s",
}


@pytest.fixture(scope="session")
def nodes():
    with start_nodes(SETTINGS) as started:
        yield started
        # Citus 13.2 can crash a worker that prepares a transaction in which it used another node.
        for worker in started[1:]:
            log = (worker.folder / "server.log").read_text()
            assert (
                re.findall(
                    r"citus_internal .*issuing BEGIN TRANSACTION.*|.*terminated by signal.*", log
                )
                == []
            )


@pytest.fixture(scope="session")
def distributed_template(nodes):
    with database_on(nodes) as name:
        form_cluster(nodes, name)
        migrate(nodes[0].dsn(name))
        distribute(nodes[0].dsn(name))
        # A template can have no connections, and Citus keeps one of its own.
        on_each(nodes, f"alter database {name} allow_connections false")
        daemons = f"pg_stat_activity where datname = '{name}'"
        on_each(nodes, f"select pg_terminate_backend(pid, 60000) from {daemons}")
        yield name


def on_each(nodes, statement):
    for node in nodes:
        with Db.open(node.dsn()) as db:
            db.run(statement)


@contextmanager
def database_on(nodes, template="template0"):
    """The name of a database that each node has while the block lasts."""
    name = f"test_{secrets.token_hex(6)}"
    on_each(nodes, f"create database {name} template {template}")
    try:
        yield name
    finally:
        wait_until(lambda: _dropped(nodes, name))


def _dropped(nodes, name):
    """Citus's own daemon may connect again between being ended and the drop."""
    with suppress(psycopg.errors.ObjectInUse):
        on_each(nodes, f"drop database if exists {name} with (force)")
        return True


def on_node(node, dsn, **options):
    """The DSN of the same database on another node."""
    return make_conninfo(node.dsn(conninfo_to_dict(dsn)["dbname"]), **options)


class NodesClock(ExitStack):
    """A test clock on each node. They show the same time, unless a test sets one of `each`."""

    def __init__(self, nodes, dsn):
        super().__init__()
        local = "-c citus.enable_ddl_propagation=off"
        self.each = [self.enter_context(Clock(on_node(n, dsn, options=local))) for n in nodes]
        self.set(self.now())

    def now(self):
        return self.each[0].now()

    def set(self, instant):
        for clock in self.each:
            clock.set(instant)
        return self.now()

    def advance(self, by):
        return self.set(self.each[0].advance(by))


def key_on(db, node):
    """An owner, or a limit's key, that this worker holds."""
    keys = (f"key:{number}" for number in count())
    return next(key for key in keys if db.call("node_of", key).port == node.port)


@contextmanager
def remote_commands(db):
    """A list of the commands that the connection sends to other nodes during the block."""
    sent = []

    def note(notice):
        if notice.message_primary.startswith("issuing "):
            sent.append(notice.message_primary.removeprefix("issuing "))

    db.add_notice_handler(note)
    db.run("set client_min_messages = notice")
    yield sent
    db.remove_notice_handler(note)


def misplaced_rows(db):
    """For each table that has any, how many rows lie in another shard than their key's."""
    tables = db.rows("select relation::text, spread_by from weir_node.spread_tables")
    found = {}
    for table, column in ((table, column) for table, column in tables if column):
        home = f"shard_name('{table}', get_shard_id_for_distribution_column('{table}', {column}))"
        counting = f"select count(*) from %1$s where {home} <> '%1$s'"
        results = db.column("select result from run_command_on_shards(%s, %s)", table, counting)
        found[table] = sum(map(int, results))
    return {table: count for table, count in found.items() if count}
