"""The ASGI middleware, and with it the answers that the Django decorator shares."""

import asyncio
from contextlib import asynccontextmanager, contextmanager
from datetime import timedelta

import psycopg
import pytest
from fastapi import BackgroundTasks, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from pgweir import AsyncWeir, InvalidArgument
from pgweir.contrib.asgi import AdmissionMiddleware, Demand, ticket_of
from tests.support import wait_until
from tests.web.serving import is_all_settled, serving, unread


@pytest.fixture
def account(weir):
    account = weir.credits("secret-owner")
    account.add(100)
    return account


@contextmanager
def site(demand, weir=None, made=None, dependencies=None, **options):
    weir = weir or AsyncWeir()

    @asynccontextmanager
    async def lifespan(_):
        async with weir:
            yield

    app = FastAPI(lifespan=lifespan, dependencies=dependencies)
    app.add_middleware(AdmissionMiddleware, weir=weir, demand=lambda *_: demand, **options)

    @app.get("/")
    async def plain(request: Request, later: BackgroundTasks, used: int = 3, then: str = ""):
        ticket_of(request).used += used
        if then == "fail":
            raise RuntimeError("the model broke")
        if then == "use":
            later.add_task(setattr, ticket_of(request), "used", used + 4)
        if then == "fail-later":
            later.add_task(int, "broken")
        if then == "slow-502":
            return StreamingResponse(never(), 502)
        return Response(status_code=502 if then == "502" else 200)

    async def never():
        yield await asyncio.Event().wait()

    @app.get("/stream")
    async def stream(request: Request, size: int):
        async def chunks():
            while True:
                ticket_of(request).used += 1
                made.append(ticket_of(request))
                yield b"t" * size
                await asyncio.sleep(0.005)

        return StreamingResponse(chunks())

    with serving(app) as client:
        yield client


def test_headers_show_only_the_named_rates(weir, account):
    own, shared = (weir.rate_limit(f"secret-{n}", n, "1 hour") for n in (2, 7777))
    with site(Demand(account, 10, rates={"calls": own}, shared_rates=[shared])) as client:
        first, _, refused = (client.get("/") for _ in range(3))
    assert first.headers["RateLimit-Policy"] == '"calls";q=2;w=3600'
    assert first.headers["RateLimit"].startswith('"calls";r=1;t=')
    assert (refused.status_code, refused.json()["code"]) == (429, "rate_limited")
    assert refused.headers["RateLimit"].startswith('"calls";r=0;t=')
    assert 3000 < int(refused.headers["Retry-After"]) < 4000
    assert (account.balance(), shared.check().remaining) == (94, 7775)


def test_a_refusal_names_no_key_and_no_figure(weir, account):
    shared = weir.rate_limit("secret-rate", 7777, "1 hour")
    account.set_budget(["secret-team"], 55, "1 day")
    assert weir.try_admit(rates=[(shared, 7777)], leases={"secret-slot": 1})
    demand = Demand(
        account, 888, spender=["secret-team"], shared_rates=[shared], leases={"secret-slot": 1}
    )
    with site(demand) as client:
        refused = client.get("/")
    assert refused.json() == {
        "title": "Payment Required",
        "status": 402,
        "code": "insufficient_credits",
        "detail": "There is not enough credit for this request.",
    }
    assert not {"retry-after", "ratelimit", "ratelimit-policy"} & set(refused.headers)


def test_a_spent_budget_says_when_it_renews(account):
    account.set_budget([], 10, "1 day")
    with site(Demand(account, 10)) as client:
        client.get("/")
        refused = client.get("/")
    assert (refused.status_code, refused.json()["code"]) == (402, "budget_exceeded")
    assert 0 < int(refused.headers["Retry-After"]) <= 86400


@pytest.mark.parametrize("size", [1, 1 << 22], ids=["flowing", "blocked"])
def test_a_stream_keeps_its_ticket_until_the_client_hangs_up(account, db, size):
    made = []
    account.add(999_900)
    with site(Demand(account, 10, leases={"slot": 1}, ttl="2 seconds"), made=made) as client:
        with unread(client, f"/stream?size={size}"):
            first_term = wait_until(lambda: made)[0].expires_at
            wait_until(lambda: made[0].expires_at > first_term)
            refused = client.get("/")
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        wait_until(lambda: made[0].settled is not None)
    assert is_all_settled(db)
    assert account.balance() == 1_000_000 - len(made)


def test_one_slot_serves_requests_that_follow_each_other(account):
    with site(Demand(account, 3, leases={"slot": 1})) as client:
        assert {client.get("/").status_code for _ in range(20)} == {200}


def test_a_failure_pays_for_what_it_used(account):
    with site(Demand(account, 10)) as client:
        assert client.get("/?then=fail").status_code == 500
    assert account.balance() == account.available() == 97


def test_a_background_task_is_billed(account):
    with site(Demand(account, 10)) as client:
        assert client.get("/?then=use").status_code == 200
    assert account.balance() == 93


def test_an_overrun_is_kept_as_unpaid(account, db, caplog):
    with site(Demand(account, 10)) as client:
        assert client.get("/?used=120").status_code == 200
    assert db.value("select amount from weir.unpaid_usage") == 20
    assert "left 20 unpaid" in caplog.text


def test_a_dependency_that_commits_after_the_response(account, weir_dsn):
    def transaction():
        with psycopg.connect(weir_dsn) as connection:
            connection.execute("select weir.deduct_credits(%s, 1)", [account.owner])
            yield

    with site(Demand(account, 10), dependencies=[Depends(transaction)]) as client:
        assert client.get("/").status_code == 200
        wait_until(lambda: account.available() == account.balance() == 96)


def test_a_demand_without_an_amount_needs_some_credit(weir, account):
    for owner, status in [(weir.credits("broke"), 402), (account, 200)]:
        with site(Demand(owner)) as client:
            assert client.get("/").status_code == status


@pytest.mark.parametrize(("then", "status"), [("fail", 500), ("502", 502), ("slow-502", 502)])
@pytest.mark.parametrize(("used", "retried"), [(0, 200), (3, 409)])
def test_a_failure_that_cost_nothing_may_be_retried(account, then, status, used, retried):
    with (
        site(Demand(account, 10, idempotency_key="once")) as client,
        client.stream("GET", f"/?used={used}&then={then}") as failed,
    ):
        assert (failed.status_code, client.get("/").status_code) == (status, retried)
    assert account.balance() == 97


def test_a_free_success_keeps_its_key_though_its_background_task_fails(account):
    with site(Demand(account, 10, idempotency_key="once")) as client:
        assert client.get("/?used=0&then=fail-later", headers={"Connection": "close"}).is_success
        assert client.get("/").status_code == 409


def test_a_cost_that_never_fits_invites_no_retry(weir):
    rates = {"tokens": (weir.rate_limit("tokens", 5, "1 minute"), 6)}
    with site(Demand(weir.credits("broke"), rates=rates)) as client:
        refused = client.get("/")
    assert (refused.status_code, refused.json()["code"]) == (422, "cost_exceeds_limit")
    assert "Retry-After" not in refused.headers


def test_the_header_says_when_there_is_more_quota(weir, account, weir_clock):
    calls = weir.rate_limit("calls", 2, "1 hour")
    weir_clock.set(weir_clock.now() - timedelta(minutes=50))
    calls.spend()
    weir_clock.advance("50 minutes")
    with site(Demand(account, rates={"calls": calls})) as client:
        admitted, refused = client.get("/"), client.get("/")
    assert 400 < refill_of(admitted) <= 600
    assert 400 < refill_of(refused) <= int(refused.headers["Retry-After"]) <= 600


def test_a_window_over_its_limit_refills_once_it_is_under(weir, weir_clock):
    start = weir_clock.now()
    for _ in range(3):
        weir.rate_limit("calls", 3, "1 hour").spend()
        weir_clock.advance("10 minutes")
    for most, minutes in [(9, 60), (3, 60), (2, 70), (1, 80)]:
        (limit,) = weir.check_admission(rates=[weir.rate_limit("calls", most, "1 hour")]).limits
        assert limit.refills_at == start + timedelta(minutes=minutes)


def refill_of(response):
    return int(response.headers["RateLimit"].rpartition("t=")[2])


def test_an_application_writes_its_own_refusal(weir, account):
    async def on_refusal(scope, refusal):
        if scope["query_string"]:
            return None
        body = {"error": refusal.code, "keys": [denial.key for denial in refusal.denials]}
        return JSONResponse(body, refusal.status, refusal.headers)

    assert weir.try_admit(leases={"slot": 1})
    with site(Demand(account, leases={"slot": 1}), on_refusal=on_refusal) as client:
        own, default = client.get("/"), client.get("/?default")
    assert own.json() == {"error": "lease_held", "keys": ["slot"]}
    assert (own.status_code, own.headers["Retry-After"]) == (429, "1")
    assert default.headers["Content-Type"] == "application/problem+json"


def test_an_idempotency_key_pays_once(account):
    with site(Demand(account, 10, idempotency_key="once")) as client:
        assert [client.get("/").status_code for _ in range(2)] == [200, 409]
    assert account.balance() == 97


def test_mistakes_are_named(weir):
    rate = weir.rate_limit("r", 1, "1 minute")
    for rates in ([rate], {"a\r\nb": rate}):
        with pytest.raises(InvalidArgument, match="rates"):
            Demand(rates=rates)
    with pytest.raises(InvalidArgument, match="AsyncWeir"):
        AdmissionMiddleware(None, weir=weir, demand=None)
    with pytest.raises(InvalidArgument, match="when_unavailable"):
        AdmissionMiddleware(None, weir=AsyncWeir(), demand=None, when_unavailable="open")
    for option in ("name", "on_refusal", "websockets"):
        with pytest.raises(InvalidArgument, match=option):
            AdmissionMiddleware(None, weir=AsyncWeir(), demand=None, **{option: 7})
    with pytest.raises(InvalidArgument, match="no ticket"):
        ticket_of({})


@pytest.mark.parametrize("key", ["", "x" * 251, "a\0", "\ud800"], ids=range(4))
def test_a_bad_idempotency_key_is_the_clients_fault(account, key):
    with site(Demand(account, 10, idempotency_key=key)) as client:
        refused = client.get("/")
    assert (refused.status_code, refused.json()["code"]) == (400, "invalid_idempotency_key")
