"""What a client that routes needs to know. tests/citus has it at work."""

import random

from pgweir import Weir
from pgweir.calls.catalog import FUNCTIONS
from pgweir.gathering.workers import hashtext
from scripts.build_citus import GENERATED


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
