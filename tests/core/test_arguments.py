"""Python names a bad argument before anything is sent."""

import pickle
from datetime import date, datetime
from enum import Enum
from uuid import uuid4

import pytest

import pgweir
from pgweir import Change, InvalidArgument, LeaseHeld, WeirError
from pgweir.calls.catalog import CATALOG
from pgweir.db.dsn import connect
from scripts.build_catalog import catalog_text

BAD_TEXT = ["a\0b", "a\ud800b"]
KEYS = [1.5, True, b"k", object(), *BAD_TEXT]
TEXTS = [5, b"k", uuid4(), *BAD_TEXT]
NUMBERS = ["x", 1.0, True, uuid4(), 2**63, 10**5000]
DOCUMENTS = [{"a": object()}, *({"a": [bad]} for bad in [*BAD_TEXT, "\\\0"]), {"\0": 1}]
INSTANTS = ["tomorrow", 5, date(2030, 1, 1), datetime(2030, 1, 1)]  # noqa: DTZ001
DURATIONS = [5, 1.5, *BAD_TEXT]
CASES = [
    ("owner", KEYS, lambda w, bad: w.credits(bad).balance()),
    ("to_owner", KEYS, lambda w, bad: w.credits("u").transfer(bad, 1)),
    ("idempotency_key", KEYS, lambda w, bad: w.credits("u").add(1, idempotency_key=bad)),
    ("dedupe_key", KEYS, lambda w, bad: w.enqueue("a", dedupe_key=bad)),
    ("dedupe_key", KEYS, lambda w, bad: w.enqueue_many([{"job": "a", "dedupe_key": bad}])),
    ("key", KEYS, lambda w, bad: w.lease(bad, "1 day")),
    ("key", KEYS, lambda w, bad: w.reset_breaker(bad)),
    ("actor", KEYS, lambda w, bad: w.lifecycle("l").subject(1).check("t", actor=bad)),
    ("description", TEXTS, lambda w, bad: w.credits("u").add(1, bad)),
    ("bucket", TEXTS, lambda w, bad: w.credits("u", bad).balance()),
    ("bucket", TEXTS, lambda w, bad: w.credits("u", bad).grants()),
    ("transition", TEXTS, lambda w, bad: w.lifecycle("l").subject(1).apply(bad)),
    ("lifecycle", TEXTS, lambda w, bad: w.lifecycle(bad).edges()),
    ("queue", TEXTS, lambda w, bad: w.list_jobs(queue=bad)),
    ("hold_id", NUMBERS, lambda w, bad: w.credits("u").release(bad)),
    ("job_id", NUMBERS, lambda w, bad: w.get_job(bad)),
    ("token", NUMBERS, lambda w, bad: w.lease("k", "1 day").renew(bad)),
    ("priority", [*NUMBERS, 2**31], lambda w, bad: w.enqueue("a", priority=bad)),
    ("allow_overdraft", ["no", 1], lambda w, bad: w.credits("u").deduct(1, allow_overdraft=bad)),
    ("as_of", INSTANTS, lambda w, bad: w.credits("u").balance(bad)),
    ("ttl", DURATIONS, lambda w, bad: w.credits("u").hold(1, bad)),
    ("per", DURATIONS, lambda w, bad: w.rate_limit("k", 1, bad)),
    ("metadata", DOCUMENTS, lambda w, bad: w.credits("u").add(1, metadata=bad)),
    ("args", DOCUMENTS, lambda w, bad: w.enqueue("a", bad)),
    ("payload", DOCUMENTS, lambda w, bad: w.lifecycle("l").subject(1).check("t", payload=bad)),
]


def test_a_bad_argument_is_named_and_leaves_the_transaction_usable(weir, db):
    with db.transaction():
        for name, values, use in CASES:
            for value in values:
                with pytest.raises(InvalidArgument, match=f"^{name} ") as error:
                    use(weir.using(db), value)
                assert error.value.details == {"code": "invalid_argument", "argument": name}
        assert weir.using(db).credits("u").add(1).balance == 1


@pytest.mark.parametrize("key", [7, uuid4()], ids=["int", "uuid"])
def test_every_key_takes_what_an_owner_takes(weir, db, key):
    weir.credits("u").add(2, idempotency_key=key)
    weir.credits("u").transfer(key, 1)
    weir.modify_credits_batch([Change("v", 1, idempotency_key=key)])
    weir.rate_limit(key, 1, "1 day").spend()
    weir.lease(key, "1 day").acquire()
    weir.breaker(key, 1, "1 day").record_failure()
    weir.enqueue("a", dedupe_key=key)

    stored = str(key)
    assert weir.credits(stored).balance() == 1
    assert weir.credits("u").add(2, idempotency_key=stored).replayed
    assert weir.modify_credits_batch([Change("v", 1, idempotency_key=stored)])[0].replayed
    assert not weir.enqueue("a", dedupe_key=stored).created
    assert not weir.rate_limit(stored, 1, "1 day").check()
    assert db.value("select key from weir.leases") == stored
    assert all([weir.reset_rate_limit(key), weir.break_lease(key), weir.reset_breaker(key)])


def test_text_that_only_looks_bad_is_kept(weir, db):
    plan = Enum("Plan", {"PRO": "pro"}, type=str).PRO
    text = "\\u0000 \\ud800 \N{GRINNING FACE} é"
    weir.credits(plan, plan).add(1, text, metadata={text: text})
    stored = db.row("select owner, bucket, description, metadata from weir.credit_entries")
    assert stored == ("pro", "pro", text, {text: text})


def test_the_facts_about_functions_are_current(weir_dsn):
    with connect(weir_dsn) as db:
        assert CATALOG.read_text() == catalog_text(db), "run `make generated`"


def test_an_error_raised_by_python_has_its_code_in_details(weir):
    lease = weir.lease("k", "1 day")
    lease.acquire()
    with pytest.raises(LeaseHeld) as held:
        lease.acquire()
    assert (held.value.details["code"], held.value.details["key"]) == ("lease_held", "k")


def test_every_exception_survives_pickling():
    exported = [getattr(pgweir, name) for name in pgweir.__all__]
    for kind in (k for k in exported if isinstance(k, type) and issubclass(k, WeirError)):
        error = kind("why", {"code": "own", "owner": "u", "available": 3})
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), vars(copy)) == (kind, "why", vars(error))
        assert kind("why").details["code"] == kind.code
