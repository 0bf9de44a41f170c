"""What an HTTP client is told of each error."""

import pytest

import pgweir
from tests.listings import quota

SECRET = "user:secret"
ERRORS = [
    (lambda weir: weir.credits(SECRET).deduct(7), 402, "insufficient_credits"),
    (lambda weir: weir.credits(SECRET).deduct(-7), 400, "invalid_request"),
    (lambda weir: weir.credits(SECRET).add(7, idempotency_key=""), 400, "invalid_idempotency_key"),
    (
        lambda weir: [weir.credits(SECRET).add(n, idempotency_key="k") for n in (7, 77)],
        409,
        "duplicate_request",
    ),
    (
        lambda weir: [weir.rate_limit(SECRET, 1, "1 hour").spend() for _ in "ab"],
        429,
        "rate_limited",
    ),
    (lambda weir: [weir.lease(SECRET, "1 hour").acquire() for _ in "ab"], 429, "lease_held"),
    (lambda weir: weir.lifecycle("listing").subject(1).apply("publish"), 409, "quota_exceeded"),
    (lambda weir: weir.lifecycle("listing").subject(7).apply("publish"), 404, "unknown_subject"),
    (
        lambda weir: weir.lifecycle("listing").subject(1).apply("close"),
        409,
        "not_from_current_state",
    ),
    (lambda weir: weir.lifecycle(SECRET).subject(1).apply("publish"), 500, "server_error"),
]


@pytest.mark.parametrize(("work", "status", "code"), ERRORS, ids=[code for *_, code in ERRORS])
def test_an_error_has_a_status_and_a_body_without_keys_or_figures(
    weir, listings, work, status, code
):
    listings.define(active=quota(0))
    listings.add(1)
    with pytest.raises(pgweir.WeirError) as caught:
        work(weir)
    problem = caught.value.problem
    headers, body = problem.as_problem()
    assert (problem.status, problem.code, "Retry-After" in headers) == (status, code, status == 429)
    assert b"secret" not in body and b"7" not in body


def test_every_class_of_error_has_a_problem():
    kinds = [
        k for k in vars(pgweir).values() if isinstance(k, type) and issubclass(k, pgweir.WeirError)
    ]
    statuses = {kind.__name__: kind("why", {}).problem.status for kind in kinds}
    assert all(400 <= status <= 503 for status in statuses.values())
    assert [statuses[name] for name in ("Unavailable", "LockTimeout", "AccessDenied")] == [
        503,
        503,
        500,
    ]


@pytest.mark.parametrize("code", ["unavailable", "deleted", "rate_limited", "lease_held"])
def test_a_guards_code_is_never_taken_for_one_of_ours(code):
    problem = pgweir.TransitionDenied("why", {"denials": [{"code": code, "guard": "g"}]}).problem
    assert (problem.status, problem.code, "Retry-After" in problem.headers) == (409, code, False)
