"""What a client that routes needs to know. tests/citus has it at work."""

import math
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from pgweir import Weir
from pgweir.calls.catalog import FUNCTIONS
from pgweir.calls.group import executor_of
from pgweir.gathering.workers import hashtext
from scripts.build_citus import GENERATED
from tests.support import wait_until


def test_the_hash_is_postgresqls(db):
    dice = random.Random(1)
    keys = ["".join(dice.choices("ab:1é🙂", k=length)) for length in range(1, 60) for _ in range(3)]
    assert list(map(hashtext, keys)) == db.column("select hashtext(unnest(%s::text[]))", keys)


def test_every_function_that_is_routed_is_on_the_workers():
    lines = (GENERATED / "functions.tsv").read_text().splitlines()
    on_workers = {line.split()[0].removeprefix("weir.") for line in lines if "on workers" in line}
    routed = {
        name
        for name, facts in FUNCTIONS.items()
        if facts.locks
        or facts.batch
        or ([*facts.parameters][:1] in (["owner"], ["key"], ["ticket"]) and not facts.is_slow)
    }
    assert routed - on_workers == set()


def test_on_one_server_a_client_that_routes_works_as_any(weir_dsn):
    with Weir(weir_dsn, route=True) as weir:
        assert weir.credits("u").add(5).balance == weir.credits("u").balance() == 5


def test_a_call_whose_worker_is_down_still_waits_its_time_for_a_lock(db, weir_dsn):
    db.call("add_credits", "u", 5)
    with Weir(weir_dsn, route=True) as weir, socket.socket() as dead, ThreadPoolExecutor() as pool:
        dead.bind(("127.0.0.1", 0))
        router = executor_of(weir).inner
        router._shards = [
            {"lowest_hash": -(2**31), "host": "127.0.0.1", "port": dead.getsockname()[1]}
        ]
        router._look_at = math.inf
        with db.transaction():
            db.call("add_credits", "u", 1)
            deducting = pool.submit(weir.credits("u").deduct, 6)
            wait_until(lambda: router._shards[0]["host"] is None)
            with pytest.raises(TimeoutError):
                deducting.result(1)
        assert deducting.result().balance == 0
