"""A private Citus cluster on loopback, for the tests and the benchmark."""

import socket
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pgweir.cluster import Cluster, find_binaries
from pgweir.db.dsn import connect

HOST = "127.0.0.1"


def has_citus() -> bool:
    """Whether the server that a Cluster would run can load Citus."""
    pg_config = find_binaries() / "pg_config"
    if not pg_config.exists():
        return False
    shared = subprocess.check_output([pg_config, "--sharedir"], text=True).strip()
    return Path(shared, "extension", "citus.control").exists()


class Node(Cluster):
    """A server with Citus loaded. Other nodes reach it on a free port of the loopback address."""

    def __init__(self, settings: Mapping[str, str]) -> None:
        super().__init__(
            {
                "shared_preload_libraries": "citus",
                "listen_addresses": HOST,
                "citus.local_hostname": HOST,
                "citus.node_conninfo": "sslmode=disable",
                "citus.enable_statistics_collection": "off",
                **settings,
            }
        )
        with socket.create_server((HOST, 0)) as probe:
            self.port = probe.getsockname()[1]


@contextmanager
def start_nodes(settings: Mapping[str, str], workers: int = 2) -> Iterator[list[Node]]:
    """The coordinator, and then the workers."""
    with ExitStack() as stack:
        yield [stack.enter_context(Node(settings)) for _ in range(1 + workers)]


def form_cluster(nodes: list[Node], database: str) -> None:
    """Makes one Citus database of those that have this name on each node."""
    for node in nodes:
        with connect(node.dsn(database)) as db:
            db.execute("create extension citus")
    with connect(nodes[0].dsn(database)) as db:
        db.execute("select citus_set_coordinator_host(%s, %s)", [HOST, nodes[0].port])
        for worker in nodes[1:]:
            db.execute("select citus_add_node(%s, %s)", [HOST, worker.port])
