"""A primary and its synchronous standby, which change places at each failover."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from psycopg.conninfo import make_conninfo

from pgweir.cluster import Cluster
from pgweir.db.dsn import connect

_SETTINGS = {
    "deadlock_timeout": "50ms",
    "shared_buffers": "256MB",
    # Only processes crash here, so what they have written survives without reaching the disk.
    "fsync": "off",
    "full_page_writes": "off",
    # A standby goes by its cluster's name. While there is none, commits wait.
    "cluster_name": "stress",
    "synchronous_standby_names": "stress",
    "wal_keep_size": "256MB",
    "wal_retrieve_retry_interval": "50ms",
}


class Server(Cluster):
    """A private server that can become another's standby, and take over from it."""

    @property
    def socket(self) -> Path:
        """Where it listens."""
        return self.folder / f".s.PGSQL.{self.port}"

    def follow(self, primary: Cluster) -> None:
        """Replaces its data with a copy of the primary's, and starts as that one's standby."""
        self.stop()
        configuration = self.data / "postgresql.conf"
        own_settings = configuration.read_bytes()
        shutil.rmtree(self.data)
        quickly = ["--checkpoint=fast", "--no-sync", "--no-manifest"]
        self._run("pg_basebackup", f"--dbname={primary.dsn()}", "--write-recovery-conf", *quickly)
        configuration.write_bytes(own_settings)
        self.start()

    def promote(self) -> None:
        """Makes the standby a primary, once it has replayed all that it received."""
        self._run("pg_ctl", "promote", "--wait")


@dataclass
class Pair:
    """Two servers. No commit is acknowledged until both have it."""

    primary: Server
    standby: Server

    def dsn(self) -> str:
        """Leads to whichever server is the primary when a connection is made."""
        hosts = f"{self.primary.folder},{self.standby.folder}"
        return make_conninfo(self.primary.dsn(), host=hosts, target_session_attrs="read-write")

    def run(self, script: str, *arguments: object) -> None:
        """Runs SQL on the primary."""
        with connect(self.dsn()) as db:
            db.execute(script.encode(), arguments or None)

    def ask(self, question: str, *arguments: object) -> bool:
        """The primary's answer to a query for one boolean."""
        with connect(self.dsn()) as db:
            return bool(db.execute(question.encode(), arguments or None).fetchall()[0][0])

    def crash_and_recover(self) -> None:
        """Crashes the primary, and starts it again."""
        self.primary.stop()
        self.primary.start()

    def fail_over(self) -> None:
        """Crashes the primary, and promotes the standby. Commits then wait for `add_standby`."""
        self.primary.stop()
        self.standby.promote()
        self.primary, self.standby = self.standby, self.primary

    def add_standby(self) -> None:
        """Makes the other server a fresh standby of the primary."""
        self.standby.follow(self.primary)


@contextmanager
def running_pair() -> Iterator[Pair]:
    """Starts a pair, and afterwards removes it with its data."""
    with Server(_SETTINGS) as primary, Server(_SETTINGS) as standby:
        standby.follow(primary)
        yield Pair(primary, standby)
