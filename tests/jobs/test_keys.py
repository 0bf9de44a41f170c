"""The keys of jobs and middleware take whatever an owner takes."""

from types import SimpleNamespace
from uuid import UUID

import pytest

from pgweir import InvalidArgument, RateLimited

USER = SimpleNamespace(
    concrete_model=SimpleNamespace(_meta=SimpleNamespace(label_lower="app.user"))
)
every_kind_of_key = pytest.mark.parametrize(
    ("key", "text"),
    [
        (7, "7"),
        (UUID(int=7), "00000000-0000-0000-0000-000000000007"),
        (SimpleNamespace(pk=7, _meta=USER), "app.user:7"),
    ],
    ids=["int", "uuid", "model"],
)


@every_kind_of_key
def test_enqueuing_stores_a_keys_text(weir, db, key, text):
    weir.enqueue("a", dedupe_key=key, limit_key=key)
    folded, _ = weir.enqueue_many([{"job": "a", "dedupe_key": key}, {"job": "b", "limit_key": key}])
    assert not folded.created
    stored = db.rows("select dedupe_key, limit_key from weir.jobs order by job_id")
    assert stored == [(text, text), (None, text)]


@every_kind_of_key
def test_middleware_takes_a_key_or_a_function_that_returns_one(jobs, key, text):
    jobs.wrap([RateLimited(5, 3600, key), RateLimited(5, 3600, lambda: key)])(lambda: None)()
    assert jobs.weir.rate_limit(text, 5, "1 hour").spend().remaining == 2


@pytest.mark.parametrize("name", ["dedupe_key", "limit_key"])
@pytest.mark.parametrize("wrong", [1.5, True, b"k", ["k"]])
def test_a_key_of_the_wrong_type_is_named(weir, db, name, wrong):
    with pytest.raises(InvalidArgument, match=f"{name} must be"):
        weir.enqueue("a", **{name: wrong})
    with pytest.raises(InvalidArgument, match=f"{name} must be"):
        weir.enqueue_many([{"job": "a"}, {"job": "a", name: wrong}])
    assert db.rows("select from weir.jobs") == []


@every_kind_of_key
def test_a_rate_limited_transition_takes_an_actor_and_an_idempotency_key(weir, listings, key, text):
    listings.define(publish={"rate_limits": [{"max_hits": 1, "per": "1 day", "scope": "actor"}]})
    listings.add(1)
    listing = weir.lifecycle("listing").subject(1)
    assert not listing.apply("publish", actor=key, idempotency_key=key).replayed
    assert listing.apply("publish", actor=text, idempotency_key=text).replayed
    assert listing.history()[0].actor == text
