from contextlib import ExitStack

import pytest

from scripts.citus_nodes import form_cluster
from tests.citus.support import database_on, key_on, on_node
from tests.support import Db


@pytest.fixture
def near(db, nodes):
    """A key that the first worker holds."""
    return key_on(db, nodes[1])


@pytest.fixture
def far(db, nodes):
    """A key that the second worker holds."""
    return key_on(db, nodes[2])


@pytest.fixture
def connect_to(nodes, weir_dsn):
    """Opens a connection to the test's database on a node: `connect_to(1, user=...)`."""
    with ExitStack() as stack:
        yield lambda number, **options: stack.enter_context(
            Db.open(on_node(nodes[number], weir_dsn, **options))
        )


@pytest.fixture
def cluster_dsn(nodes):
    """A Citus database without pgweir."""
    with database_on(nodes) as name:
        form_cluster(nodes, name)
        yield nodes[0].dsn(name)
