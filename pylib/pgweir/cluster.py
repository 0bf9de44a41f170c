"""A private PostgreSQL server for demos, benchmarks and tests, on a socket in a private folder."""

import os
import pwd
import re
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, urlencode

from psycopg import sql
from psycopg.conninfo import make_conninfo

from pgweir.db.dsn import connect
from pgweir.errors import WeirError
from pgweir.schema import migrate

_USUAL_PLACES = (
    "usr/lib/postgresql/*/bin",
    "usr/pgsql-*/bin",
    "opt/homebrew/opt/postgresql*/bin",
    "usr/local/opt/postgresql*/bin",
    "home/linuxbrew/.linuxbrew/opt/postgresql*/bin",
)


class ClusterError(WeirError):
    """PostgreSQL's server programs were not found, or one of them failed."""

    code = "cluster_failed"


def find_binaries() -> Path:
    """The folder of PostgreSQL's server programs."""
    if chosen := os.environ.get("PGWEIR_PG_BIN"):
        if not _has_server(Path(chosen)):
            raise ClusterError(f"PGWEIR_PG_BIN is {chosen}, which has no initdb and postgres")
        return Path(chosen).absolute()
    for folder in _candidates():
        if _has_server(folder):
            return folder
    raise ClusterError(
        "found no PostgreSQL server; run `sudo apt-get install postgresql` or "
        "`brew install postgresql`, or set PGWEIR_PG_BIN"
    )


def _has_server(folder: Path) -> bool:
    return all((folder / program).is_file() for program in ("initdb", "pg_ctl", "postgres"))


def _candidates() -> Iterator[Path]:
    if initdb := shutil.which("initdb"):
        yield Path(initdb).resolve().parent
    if pg_config := shutil.which("pg_config"):
        answer = subprocess.run([pg_config, "--bindir"], capture_output=True, text=True)
        yield Path(answer.stdout.strip())
    for place in _USUAL_PLACES:
        yield from sorted(Path("/").glob(place), key=lambda p: _numbers(str(p)), reverse=True)


def _numbers(text: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", text)]


def server_major() -> int:
    """The major version of the server that a Cluster would run."""
    return _numbers(subprocess.check_output([find_binaries() / "postgres", "-V"], text=True))[0]


class Cluster:
    """A private server. A `with` block starts it, and afterwards removes it with its data.

    `settings` are lines for postgresql.conf. It listens on a socket only, and trusts every user.
    """

    user = "postgres"
    port = 5432

    def __init__(self, settings: Mapping[str, str] | None = None) -> None:
        self.binaries = find_binaries()
        self._settings = {"max_connections": "200", **(settings or {})}

    def dsn(self, database: str = "postgres", user: str = user) -> str:
        """The URL for connecting to one of its databases. It needs no password."""
        place = urlencode({"host": self.folder, "port": self.port}, safe="/", quote_via=quote)
        return f"postgresql://{quote(user, safe='')}@/{quote(database, safe='')}?{place}"

    def __enter__(self) -> Self:
        with ExitStack() as undo:
            # A socket's path may have only about 100 bytes, and the server's account may have no
            # access to root's TMPDIR. In either case the folder goes in /tmp.
            temp = Path(tempfile.gettempdir())
            is_open = all(p.stat().st_mode & 0o001 for p in (temp, *temp.resolve().parents))
            fits = len(str(temp)) < 60 and (is_open or not server_account())
            self.folder = Path(tempfile.mkdtemp(prefix="pgweir-", dir=None if fits else "/tmp"))
            self.data = self.folder / "data"
            undo.callback(shutil.rmtree, self.folder)
            self._initialize()
            undo.callback(self.stop)
            self.start()
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    def _initialize(self) -> None:
        if account := server_account():
            os.chown(self.folder, account["user"], account["group"])
        options = ["--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"]
        self._run("initdb", f"--username={self.user}", *options)
        settings = {
            "listen_addresses": "",
            "port": str(self.port),
            "unix_socket_directories": f'"{self.folder}"',
            **self._settings,
        }
        with (self.data / "postgresql.conf").open("a", encoding="utf-8") as conf:
            conf.writelines(f"{name} = '{value}'\n" for name, value in settings.items())

    def start(self) -> None:
        """Starts the server again after `stop`, and waits until it accepts connections."""
        self._run("pg_ctl", "start", "--wait", f"--log={self.folder / 'server.log'}")

    def stop(self) -> None:
        """Stops the server as a crash would: at once, leaving recovery to the next start."""
        if (self.data / "postmaster.pid").exists():
            self._run("pg_ctl", "stop", "--wait", "--mode=immediate")

    def _run(self, program: str, *arguments: str) -> None:
        done = subprocess.run(
            [self.binaries / program, f"--pgdata={self.data}", *arguments],
            cwd=self.folder,
            env={name: value for name, value in os.environ.items() if not name.startswith("PG")},
            capture_output=True,
            text=True,
            **server_account(),
        )
        if done.returncode:
            log = self.folder / "server.log"
            tail = log.read_text(errors="replace").splitlines()[-3:] if log.exists() else []
            raise ClusterError(" ".join([f"{program} failed:", *done.stderr.split(), *tail]))


def server_account() -> dict[str, Any]:
    """Arguments for `subprocess` that drop root's rights, since PostgreSQL refuses to have them."""
    if os.geteuid() != 0:
        return {}
    try:
        account = pwd.getpwnam("postgres")
    except KeyError:
        account = pwd.getpwnam("nobody")
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}


@contextmanager
def scratch_database(dsn: str | None = None) -> Iterator[str]:
    """The DSN of a new, migrated database: on the given server, or else on a private one."""
    with ExitStack() as stack:
        server = stack.enter_context(Cluster()).dsn() if dsn is None else dsn
        name = f"pgweir_scratch_{secrets.token_hex(4)}"
        _administer(server, "create database {}", name)
        stack.callback(_administer, server, "drop database {} with (force)", name)
        scratch = make_conninfo(server, dbname=name)
        migrate(scratch)
        yield scratch


def _administer(dsn: str, statement: str, database: str) -> None:
    with connect(dsn) as connection:
        connection.execute(sql.SQL(statement).format(sql.Identifier(database)))
