import json
import os
import shutil
import subprocess
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection, IncompleteRead

import pytest

from tests.support import ROOT, fail_first, needs_program, wait_until

TOKENS_IN_TWO_SECONDS = 40  # at most, since the example waits 50 ms for each


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("node")
    shutil.copytree(ROOT / "examples" / "node", folder, dirs_exist_ok=True)
    install = [needs_program("npm"), "install", "--no-audit", "--no-fund", "--no-package-lock"]
    subprocess.run(install, cwd=folder, check=True)
    return folder


def test_a_node_program_that_uses_only_the_sql(weir_dsn, db, examples):
    environment = {**os.environ, "PGWEIR_DSN": weir_dsn}
    printed = subprocess.check_output(
        ["node", "checkout.js"], cwd=examples, env=environment, text=True
    )
    assert printed == "3 of 20 orders were paid\nrefused: 10 available\n"
    assert (db.call("credit_balance", "user:1"), db.value("select count(*) from weir.jobs")) == (
        6,
        3,
    )


class Service:
    """A running stream.js, and its client."""

    def __init__(self, process, stack):
        self.process, self._stack = process, stack
        self._port = int(self.said().split()[-1])

    def said(self):
        return self.process.stdout.readline().strip()

    def get(self, tokens, key="demo"):
        connection = HTTPConnection("127.0.0.1", self._port, timeout=60)
        self._stack.enter_context(closing(connection))
        headers = {"Authorization": f"Bearer {key}", "Connection": "close"}
        connection.request("GET", f"/?tokens={tokens}", headers=headers)
        return self._stack.enter_context(connection.getresponse())

    def refusal(self, tokens):
        response = self.get(tokens)
        return response.status, json.load(response)["code"], response.getheader("Retry-After")


@pytest.fixture
def service(examples, weir_dsn, db, weir_clock):
    db.call("add_credits", "org:1", 1000)
    environment = {**os.environ, "PGWEIR_DSN": weir_dsn, "PORT": "0"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with ExitStack() as stack:
        process = subprocess.Popen(["node", "stream.js"], cwd=examples, env=environment, **pipes)
        stack.enter_context(process)
        stack.callback(process.kill)
        yield Service(process, stack)
    assert db.call_rows("verify_credits") == []


def receive(response, most=500):
    """How many tokens arrive, up to `most`, before the stream ends or breaks."""
    count = 0
    with suppress(IncompleteRead, ConnectionError):
        while count < most and response.readline().endswith(b"\n"):
            count += 1
    return count


def charges(db):
    return db.column("select -amount from weir.credit_entries where amount < 0")


def reported(db):
    return db.value("select reported from weir.tickets")


def lapse_and_sweep(db, clock):
    clock.advance("2 minutes")
    db.run("call weir.sweep()")


def test_a_stream_is_charged_what_it_delivered_despite_conflicts(service, db):
    fail_first(db, "weir_private.credit_entries", 2, "raise serialization_failure")
    assert receive(service.get(5)) == 5
    assert (service.said(), charges(db)) == ("charged 5", [5])
    assert db.value("select last_value from failures") == 3


def test_refusals_say_when_to_come_back(service, db):
    assert [service.get(tokens).status for tokens in (0, 501, "many")] == [400] * 3
    assert service.get(1, key="other").status == 401
    streams = service.get(400), service.get(400)
    assert service.refusal(1) == (429, "lease_held", "1")
    assert service.refusal(500) == (402, "insufficient_credits", None)
    for stream in streams:
        stream.close()
        assert service.said().startswith("charged")

    db.call("spend_rate_limit", "requests:key:1", 60, "1 minute", 58)
    status, code, seconds = service.refusal(1)
    assert (status, code) == (429, "rate_limited") and 1 <= int(seconds) <= 61
    db.call("set_budget", "org:1", ["key:1"], 400, "1 day")
    status, code, seconds = service.refusal(400)
    assert (status, code) == (402, "budget_exceeded") and 1 <= int(seconds) <= 86400


def test_a_hang_up_stops_the_stream_and_settles(service, db):
    with service.get(500) as response:
        delivered = receive(response, 5)
    assert service.said().startswith("charged")
    (charged,) = charges(db)
    assert delivered <= charged < 500  # more may have been on their way
    assert db.call("credit_available", "org:1") == 1000 - charged


def test_sigterm_settles_every_stream(service, db):
    streams = service.get(500), service.get(500)
    begun = [receive(stream, 3) for stream in streams]
    service.process.terminate()
    delivered = [first + receive(stream) for first, stream in zip(begun, streams, strict=True)]
    assert service.process.wait(60) == 0
    assert sorted(charges(db)) == sorted(delivered) and max(delivered) < 500


def test_a_pending_settlement_is_finished_by_the_sweep(service, db, connect):
    response = service.get(500)
    with (other := connect()).transaction():
        other.call("add_credits", "org:1", 1)
        service.process.terminate()
        delivered = receive(response)
        assert (service.said(), charges(db)) == (f"pending {delivered}", [])
    db.run("call weir.sweep()")
    assert charges(db) == [delivered]


def test_a_failed_settlement_is_logged_for_booking(service, db, cli, weir_clock):
    fail_first(db, "weir_private.credit_entries", 1, "raise 'out of order'")
    assert receive(service.get(3)) == 3
    assert service.said() == "could not settle: out of order"
    assert cli("credits", "record-lost-usage", input=service.said()).returncode == 0
    lapse_and_sweep(db, weir_clock)
    assert sum(charges(db)) == 3


def test_a_kill_loses_at_most_two_seconds_and_charges_nothing_twice(service, db, weir_clock):
    response = service.get(500)
    first = wait_until(lambda: reported(db))
    second = wait_until(lambda: (latest := reported(db)) > first and latest)
    delivered = receive(response, second + 25)  # shortly before the next report
    service.process.kill()
    delivered += receive(response)
    service.process.wait()
    assert charges(db) == []

    lapse_and_sweep(db, weir_clock)
    (charged,) = charges(db)
    assert delivered - TOKENS_IN_TWO_SECONDS <= charged <= delivered

    lapse_and_sweep(db, weir_clock)
    db.call("add_credits", "org:1", 1)
    assert (charges(db), db.call("credit_available", "org:1")) == ([charged], 1001 - charged)
