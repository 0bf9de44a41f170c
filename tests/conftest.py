"""Chooses the quick tier and the order, and runs the credit and limit tests as for Citus too."""

import gc
import os
import shutil
import tempfile

import pytest

from pgweir.schema import distribute, migrate
from pgweir.testing import new_database
from tests.citus.emulation import emulate_shards
from tests.citus.support import NodesClock, database_on, needs_citus
from tests.support import Db, needs_program

DISTRIBUTED = {"admission", "calls", "credits", "limits"}
MEMORY = "/dev/shm"
WAITING = {"jobs", "web", "wrapper"}
SHARING_A_SETUP = {"test_move", "test_node", "test_worker_failover"}
SLOW_FILES = {
    "test_release",
    "test_model",
    "test_stress",
    "test_packaging",
    "test_live_upgrade",
    "test_runner",
    "test_models",
    "test_marketplace",
    "test_projects",
    "test_worker_failover",
    "test_move",
}


def pytest_xdist_auto_num_workers():
    """One more than there are cores, since many tests wait for a server or a timeout."""
    return os.cpu_count() + 1


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(config, items):
    """Adds each file's first fast test to the quick tier, and puts the slow tests first.

    A slow test that started last would keep one core busy while the others had nothing to do.
    """
    files = set()
    for test in items:
        if test.path.stem in SLOW_FILES:
            test.add_marker("slow")
        if not (is_slow(test) or test.get_closest_marker("thorough") or test.path in files):
            files.add(test.path)
            test.add_marker("quick")
        if test.path.stem in SHARING_A_SETUP:
            test.add_marker(pytest.mark.xdist_group(test.path.stem))
    if hasattr(config, "workerinput"):
        spread_waiting_tests(items)
    items.sort(key=lambda test: (not is_slow(test), not is_race(test)))


def spread_waiting_tests(items):
    """Mixes them evenly with the rest, so that the workers do not all wait at the same time."""
    waiting = [test for test in items if test.path.parent.name in WAITING]
    busy = [test for test in items if test.path.parent.name not in WAITING]
    place = {test: n / len(tests) for tests in (waiting, busy) for n, test in enumerate(tests)}
    items.sort(key=place.get)


def is_race(test):
    """Its many connections would take the cores from a waiting test that has a lease to renew."""
    return "race" in test.function.__code__.co_names


def is_slow(test):
    return test.get_closest_marker("slow") is not None


def pytest_collection_finish():
    """Spares the garbage collector from walking every module and test, again and again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def servers_in_memory(tmp_path_factory):
    """Each test copies and removes some 500 files, which is cheaper off the disk."""
    tmp_path_factory.getbasetemp()  # This stays on the disk, since pytest keeps it afterwards.
    has_room = os.access(MEMORY, os.W_OK) and shutil.disk_usage(MEMORY).free > 4 * 2**30
    with pytest.MonkeyPatch.context() as patch:
        if has_room and "TMPDIR" not in os.environ:
            patch.setenv("TMPDIR", MEMORY)
            patch.setattr(tempfile, "tempdir", MEMORY)
        yield


def on_copies(test):
    """The crowds of a race add much time, and no statement that the other tests lack."""
    if test.path.parent.name not in ("admission", "credits") or is_race(test):
        return []
    marks = [pytest.mark.thorough] if test.path.stem in SLOW_FILES else []
    return [pytest.param("copies", marks=marks)]


def pytest_generate_tests(metafunc):
    test = metafunc.definition
    if test.path.parent.name in DISTRIBUTED and "topology" in metafunc.fixturenames:
        citus = (
            []
            if test.get_closest_marker("one_server")
            else [pytest.param("citus", marks=needs_citus)]
        )
        copies = on_copies(test) if citus else []
        metafunc.parametrize("topology", ["plain", *copies, *citus])


@pytest.fixture(scope="session")
def copies_template(weir_cluster, weir_template):
    with new_database(weir_cluster, weir_template) as name:
        with Db.open(weir_cluster.dsn(name)) as db:
            emulate_shards(db)
        yield name


@pytest.fixture
def topology(request):
    return "citus" if request.path.parent.name == "citus" else "plain"


@pytest.fixture
def weir_dsn(request, topology):
    if topology == "plain":
        yield request.getfixturevalue("weir_dsn")
        return
    if topology == "copies":
        cluster = request.getfixturevalue("weir_cluster")
        with new_database(cluster, request.getfixturevalue("copies_template")) as name:
            yield cluster.dsn(name)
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
    if topology in ("plain", "copies"):
        yield request.getfixturevalue("weir_clock")
        return
    with NodesClock(request.getfixturevalue("nodes"), weir_dsn) as clock:
        yield clock


@pytest.fixture
def browser():
    """A context of a real Chromium."""
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        chromium = driver.chromium.launch(
            executable_path=needs_program("chromium"), args=quiet, chromium_sandbox=os.getuid() != 0
        )
        yield chromium.new_context(viewport={"width": 1280, "height": 700})
        chromium.close()
