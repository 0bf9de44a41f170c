"""Runs the credit and limit tests twice: on one server, and distributed over Citus."""

import pytest

from pgweir.schema import distribute, migrate
from tests.citus.support import NodesClock, database_on, needs_citus

DISTRIBUTED = {"admission", "calls", "credits", "limits"}


def pytest_generate_tests(metafunc):
    test = metafunc.definition
    if test.path.parent.name in DISTRIBUTED and "topology" in metafunc.fixturenames:
        citus = (
            []
            if test.get_closest_marker("one_server")
            else [pytest.param("citus", marks=needs_citus)]
        )
        metafunc.parametrize("topology", ["plain", *citus])


@pytest.fixture
def topology(request):
    return "citus" if request.path.parent.name == "citus" else "plain"


@pytest.fixture
def weir_dsn(request, topology):
    if topology == "plain":
        yield request.getfixturevalue("weir_dsn")
        return
    if topology == "citus, not from a template":  # which no node can be added to
        migrate(dsn := request.getfixturevalue("cluster_dsn"))
        distribute(dsn)
        yield dsn
        return
    nodes = request.getfixturevalue("nodes")
    with database_on(nodes, request.getfixturevalue("distributed_template")) as database:
        yield nodes[0].dsn(database)


@pytest.fixture
def weir_clock(request, topology, weir_dsn):
    if topology == "plain":
        yield request.getfixturevalue("weir_clock")
        return
    with NodesClock(request.getfixturevalue("nodes"), weir_dsn) as clock:
        yield clock
