"""Each private name in pgweir.compat still does what pgweir needs.

Those of Django are checked in tests/django/compat.
"""

import ast
import asyncio

import asyncpg
import psycopg
import pytest
from psycopg_pool import ConnectionPool
from sqlalchemy import create_engine, event
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from pgweir.compat.asyncpg import parameters
from pgweir.compat.psycopg import number_statements_from
from pgweir.compat.psycopg_pool import configure_of, pool_of
from pgweir.compat.sqlalchemy import binds_of, is_flushing
from tests.support import ROOT

pytestmark = pytest.mark.quick

DOCUMENTED = {"_make", "_meta", "_state", "_base_manager", "_default_manager"}  # by Django
DOCUMENTED |= {"_asdict", "_exit", "_fields", "_replace"}  # by Python


class Base(DeclarativeBase):
    pass


class Note(Base):
    __tablename__ = "notes"
    id: Mapped[int] = mapped_column(primary_key=True)


@pytest.fixture
def engine(empty_dsn):
    engine = create_engine("postgresql+psycopg://", creator=lambda: psycopg.connect(empty_dsn))
    yield engine
    engine.dispose()


def test_psycopg_numbers_statements_from_where_it_is_told(db):
    number_statements_from(db, 12345)
    db.execute("select 1", prepare=True)
    assert "12345" in db.value("select name from pg_prepared_statements")


def test_a_pool_tells_its_configure_and_a_connection_its_pool(db, weir_dsn):
    def configure(connection):
        pass

    with (
        ConnectionPool(weir_dsn, configure=configure, open=True) as pool,
        pool.connection() as lent,
    ):
        assert (configure_of(pool), pool_of(lent), pool_of(db)) == (configure, pool, None)


def test_asyncpg_tells_where_it_is_connected(weir_cluster):
    address = {"host": str(weir_cluster.folder), "port": "5432", "user": "postgres"}

    async def ask():
        connection = await asyncpg.connect(**address, database="postgres", password="secret")
        try:
            return parameters(connection)
        finally:
            await connection.close()

    expected = address | {"dbname": "postgres", "password": "secret"}
    assert asyncio.run(ask()).items() >= expected.items()


def test_a_session_tells_when_it_flushes(engine):
    Base.metadata.create_all(engine)
    with Session(engine) as session:
        seen = [is_flushing(session)]
        event.listen(session, "after_flush", lambda *_: seen.append(is_flushing(session)))
        session.add(Note())
        session.flush()
    assert seen == [False, True]


def test_a_session_tells_its_binds(engine):
    assert (set(binds_of(Session(binds={Note: engine}))), binds_of(Session())) == ({engine}, [])


def private_names(paths):
    """The private attributes that these files use, and the names that they define themselves."""
    used, defined = set(), set()
    for node in (node for path in paths for node in ast.walk(ast.parse(path.read_text()))):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.Name(name, ast.Store()):
                defined.add(name)
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                defined.add(name)
            case ast.Attribute(attr=name) | ast.Call(
                ast.Name("getattr"), [_, ast.Constant(name), *_]
            ):
                used.add(name)
    return {name for name in used if name.startswith("_") and not name.endswith("__")}, defined


def test_no_other_module_uses_a_private_name_of_a_library():
    paths = (ROOT / "pylib/pgweir").rglob("*.py")
    used, ours = private_names(path for path in paths if path.parent.name != "compat")
    assert "_meta" in used
    assert used - ours - DOCUMENTED == set(), "move these to pgweir.compat"
