"""The processes that a run starts, kills and starts again."""

import shutil
import subprocess
from pathlib import Path
from typing import Any

import click
from psycopg.conninfo import make_conninfo

from pgweir.cluster import Cluster, server_account


class Process:
    """A program that must run until it is killed. Its standard error goes to `log`."""

    def __init__(self, command: list[str], log: Path, **options: Any) -> None:
        self._command, self._log, self._options = command, log, options
        self.start()

    def start(self) -> None:
        """Runs the command again, after `kill` or `shut_down`."""
        with self._log.open("w") as log:
            self._running = subprocess.Popen(self._command, stderr=log, **self._options)

    @property
    def pid(self) -> int:
        """Of its latest start."""
        return self._running.pid

    def kill(self) -> None:
        """Ends it with no chance to tidy up."""
        self._running.kill()
        self._running.wait()

    def shut_down(self) -> None:
        """Asks it to end, as a deploy does, and waits until it has."""
        self._running.terminate()
        self._running.wait(timeout=60)

    def kill_and_replace(self) -> None:
        """Kills it, and runs the same command again."""
        self.kill()
        self.start()

    def has_logged(self, words: str) -> bool:
        """Whether it has written these words since it was last started."""
        return words.encode() in self._log.read_bytes()

    def has_ended(self) -> bool:
        """Whether it is no longer running."""
        return self._running.poll() is not None

    def require_alive(self) -> None:
        """Raises, with the end of its log, if it has ended by itself."""
        if self.has_ended():
            last_words = self._log.read_text(errors="replace")[-3000:]
            raise click.ClickException(f"{' '.join(self._command)} ended by itself:\n{last_words}")


class Pooler(Process):
    """PgBouncer in transaction mode. Its files stay in the folder of the first server it serves."""

    _PORT = 6432

    def __init__(self, server: Cluster, log: Path) -> None:
        program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
        if not program:
            raise click.ClickException("found no pgbouncer; run scripts/install-packages pgbouncer")
        self.dsn = make_conninfo(server.dsn(), port=self._PORT)
        self._file = server.folder / "pgbouncer.ini"
        self._configure(server)
        super().__init__([program, str(self._file)], log, cwd=server.folder, **server_account())

    def point_to(self, server: Cluster) -> None:
        """Starts again in front of another server."""
        self._configure(server)
        self.kill_and_replace()

    def _configure(self, server: Cluster) -> None:
        self._file.write_text(f"""
[databases]
postgres = host={server.folder} port={server.port} user={server.user}
[pgbouncer]
unix_socket_dir = {self._file.parent}
listen_port = {self._PORT}
auth_type = any
pool_mode = transaction
default_pool_size = 12
server_round_robin = 1
server_login_retry = 0.1
""")
        self._file.chmod(0o644)
