"""What clients were given is what is billed, whatever happens to real servers with open streams.

Run it with `-s` to see the figures.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psycopg
import pytest

from pgweir import Weir
from pgweir.cluster import Cluster
from pgweir.schema import migrate
from pgweir.testing import Clock
from tests.support import wait_until

pytestmark = pytest.mark.slow
FUNDS = 300  # less than is delivered, so that some of it is unpaid
ENDLESS = 3000
REPORTS = "select from weir_private.usage_reports where owner = %s"


class Server:
    """A server in a process group of its own, with one owner, and the clients of its streams."""

    def __init__(self, stack, dsn, app, grace=1):
        self.dsn, self.app, self.owner = dsn, app, "org:1" if app == "manual" else app
        self.streams = 4 if app == "manual" else 10
        with Weir(dsn) as weir:
            self.funds = weir.credits(self.owner).add(400 if app == "manual" else FUNDS).balance
        self.threads = stack.enter_context(ThreadPoolExecutor(20))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
            command = (
                f"gunicorn streaming_site:{app}() --bind fd://{fd} --threads 20 "
                f"--graceful-timeout {grace} --no-control-socket"
                if app == "django_wsgi"
                else f"uvicorn streaming_site:{app} --factory --fd {fd} --ws none "
                f"--timeout-graceful-shutdown {grace} --no-access-log"
            )
            self.process = subprocess.Popen(
                [sys.executable, "-m", *command.split()],
                cwd=Path(__file__).parent,
                env={**os.environ, "PGWEIR_DSN": dsn, "OWNER": self.owner},
                pass_fds=[fd],
                start_new_session=True,
            )
        self.client = stack.enter_context(httpx.Client(base_url=url, trust_env=False, timeout=60))
        stack.callback(self.kill)

    def kill(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def open_streams(self, count):
        def read(number):
            query = {"stream": number, "count": count}
            with (
                suppress(httpx.TransportError),
                self.client.stream("GET", "/tokens", params=query) as response,
            ):
                response.raise_for_status()
                for _ in response.iter_lines():
                    self.arrivals[number].append(time.monotonic())

        self.arrivals = [[] for _ in range(self.streams)]
        self.readers = [self.threads.submit(read, number) for number in range(self.streams)]

    def delivered(self):
        """Waits until every stream has ended."""
        for reader in self.readers:
            reader.result()
        return sum(map(len, self.arrivals))

    def ask(self, query):
        with psycopg.connect(self.dsn) as connection:
            return connection.execute(query, [self.owner]).fetchall()

    def has_open_tickets(self):
        return self.ask("select from weir.tickets where owner = %s and status = 'open'")

    def billed(self):
        """What was charged plus what is unpaid. No credit is left held, and no slot."""
        with Weir(self.dsn) as weir:
            # The sweep skips an owner whom the server's own keeper is billing just then.
            wait_until(lambda: not weir.sweep_step() and not self.ask(REPORTS), 30)
            account = weir.credits(self.owner)
            assert account.available() == account.balance()
            assert weir.check_admission(leases={self.owner: 1, f"streams:{self.owner}": 1})
            assert weir.verify_credits() == []
            charged = self.funds - account.balance()
        rows = self.ask("select amount from weir.unpaid_usage where owner = %s")
        unpaid = sum(amount for (amount,) in rows)
        print(f"\n{self.app}: delivered {self.delivered()}, charged {charged}, unpaid {unpaid}")
        return charged + unpaid


@contextmanager
def streaming(dsn, count, apps=("fastapi", "django_wsgi"), **options):
    """Servers whose streams, of `count` tokens, have all begun."""
    with ExitStack() as stack:
        servers = [Server(stack, dsn, app, **options) for app in apps]
        for server in servers:
            server.client.get("/ready")
        for server in servers:
            server.open_streams(count)
        wait_for_tokens(servers, 1)
        yield servers


def wait_for_tokens(servers, count):
    wait_until(lambda: all(len(got) >= count for each in servers for got in each.arrivals), 30)


def assert_billed_in_full(servers, count):
    for server in servers:
        assert server.delivered() == server.streams * count
        wait_until(lambda server=server: not server.has_open_tickets(), 10)
        assert server.billed() == server.delivered()


def test_uvicorn_cuts_its_streams_in_a_deploy(weir_dsn):
    with streaming(weir_dsn, ENDLESS, ["manual", "fastapi", "django_asgi"]) as servers:
        for server in servers:
            server.process.terminate()
        for server in servers:
            assert server.process.wait(30) == -signal.SIGTERM  # so nothing ran at exit
            assert server.billed() == server.delivered()


def test_gunicorn_finishes_its_streams_in_a_deploy(weir_dsn):
    with streaming(weir_dsn, 50, ["django_wsgi"], grace=30) as (server,):
        server.process.terminate()
        assert server.delivered() == server.streams * 50
        server.client.close()
        server.process.wait(30)
        assert server.billed() == server.delivered()


def test_the_database_crashes():
    with Cluster({"fsync": "off"}) as cluster:
        migrate(cluster.dsn())
        with streaming(cluster.dsn(), 100) as servers:
            wait_for_tokens(servers, 85)  # after the first report
            cluster.stop()
            for server in servers:
                server.delivered()
            cluster.start()
            assert_billed_in_full(servers, 100)


def test_the_owner_stays_locked(weir_dsn, db):
    with streaming(weir_dsn, 50) as servers:
        with db.transaction():
            for server in servers:
                db.call("deduct_credits", server.owner, 1)
                db.call("add_credits", server.owner, 1)
            for server in servers:
                server.delivered()
                wait_until(lambda server=server: not server.has_open_tickets(), 10)
            assert db.value("select count(*) from weir.leases") == 0
        assert_billed_in_full(servers, 50)


def test_the_pool_is_full(weir_dsn, db):
    with streaming(weir_dsn, 50) as servers, db.transaction():
        db.run("select pg_advisory_xact_lock(1)")
        for server in servers * 2:
            server.threads.submit(server.client.get, "/hog")
        waiting = "select count(*) from pg_locks where locktype = 'advisory' and not granted"
        wait_until(lambda: db.value(waiting) == 4, 10)
        assert_billed_in_full(servers, 50)


@pytest.mark.parametrize("by", ["kill", "gunicorn, when its grace is over"])
def test_a_killed_server_loses_two_seconds_at_most(weir_dsn, by):
    apps = ["fastapi", "django_wsgi"] if by == "kill" else ["django_wsgi"]
    with streaming(weir_dsn, ENDLESS, apps) as servers:
        wait_for_tokens(servers, 125 if by == "kill" else 75)
        for server in servers:
            server.kill() if by == "kill" else server.process.terminate()
        for server in servers:
            server.delivered()
        with Clock(weir_dsn) as clock:
            clock.advance("16 minutes")
            for server in servers:
                billed = server.billed()
                tickets = "select spender[1]::int, reported from weir.tickets where owner = %s"
                reported = dict(server.ask(tickets))
                # A chunk is counted just before it is sent.
                assert billed == sum(reported.values()) <= server.delivered() + server.streams
                for number, got in enumerate(server.arrivals):
                    assert reported[number] >= sum(at < got[-1] - 2 for at in got) > 0
