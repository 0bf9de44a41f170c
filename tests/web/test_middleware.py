"""The ASGI middleware, and with it the answers that the Django decorator shares."""

import asyncio
from contextlib import asynccontextmanager, contextmanager
from datetime import timedelta

import pytest
from fastapi import BackgroundTasks, FastAPI, Request
from fastapi.responses import StreamingResponse
from psycopg_pool import ConnectionPool

from pgweir import AsyncWeir, InvalidArgument, Unavailable, Weir
from pgweir.contrib.asgi import AdmissionMiddleware, Demand, ticket_of
from pgweir.contrib.web import answer_to
from tests.support import wait_until
from tests.web.serving import is_all_settled, serving, unread


@pytest.fixture
def account(weir):
    account = weir.credits("secret-owner")
    account.add(100)
    return account


@contextmanager
def site(demand, weir=None, made=None, **options):
    weir = weir or AsyncWeir()

    @asynccontextmanager
    async def lifespan(_):
        async with weir:
            yield

    app = FastAPI(lifespan=lifespan)
    app.add_middleware(AdmissionMiddleware, weir=weir, demand=lambda *_: demand, **options)

    @app.get("/")
    async def plain(request: Request, later: BackgroundTasks, used: int = 3, then: str = ""):
        ticket_of(request).used += used
        if then == "fail":
            raise RuntimeError("the model broke")
        if then == "use":
            later.add_task(setattr, ticket_of(request), "used", used + 4)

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


def test_what_cannot_be_billed_is_logged(account, caplog):
    with site(Demand(account, 10)) as client:
        assert client.get("/?then=use").status_code == 200
        assert client.get("/?used=120").status_code == 200
    assert "4 was used after the response ended" in caplog.text
    assert "left 23 unpaid" in caplog.text


def test_an_idempotency_key_pays_once(account):
    with site(Demand(account, 10, idempotency_key="once")) as client:
        assert [client.get("/").status_code for _ in range(2)] == [200, 409]
    assert account.balance() == 97


@pytest.mark.parametrize(("options", "status"), [({}, 503), ({"when_unavailable": "serve"}, 200)])
def test_without_a_database(account, tmp_path, caplog, options, status):
    away = AsyncWeir(f"host={tmp_path}", pool_size=0, attempts=1)
    with site(Demand(account, 10), away, **options) as client:
        response = client.get("/")
    assert response.status_code == status
    assert str(tmp_path) not in response.text
    assert ("served unmetered, and used 3" in caplog.text) == (status == 200)


def test_a_locked_account_is_never_served_free(account, db):
    impatient = AsyncWeir(lock_timeout=timedelta(milliseconds=20))
    with site(Demand(account, 10), impatient, when_unavailable="serve") as client, db.transaction():
        db.call("deduct_credits", account.owner, 1)
        assert client.get("/").status_code == 503


def test_a_full_pool_is_never_served_free(weir_dsn):
    with (
        ConnectionPool(weir_dsn, min_size=1, timeout=0.05, open=True) as pool,
        pool.connection(timeout=60),
        pytest.raises(Unavailable) as full,
    ):
        Weir(pool).schema_version()
    assert answer_to(full.value, Demand(), "serve").status == 503


def test_mistakes_are_named(weir):
    rate = weir.rate_limit("r", 1, "1 minute")
    for rates in ([rate], {"a\r\nb": rate}):
        with pytest.raises(InvalidArgument, match="rates"):
            Demand(rates=rates)
    with pytest.raises(InvalidArgument, match="AsyncWeir"):
        AdmissionMiddleware(None, weir=weir, demand=None)
    with pytest.raises(InvalidArgument, match="when_unavailable"):
        AdmissionMiddleware(None, weir=AsyncWeir(), demand=None, when_unavailable="open")
    with pytest.raises(InvalidArgument, match="no ticket"):
        ticket_of({})


@pytest.mark.parametrize("key", ["", "x" * 251, "a\0", "\ud800"], ids=range(4))
def test_a_bad_idempotency_key_is_the_clients_fault(account, key):
    with site(Demand(account, 10, idempotency_key=key)) as client:
        refused = client.get("/")
    assert (refused.status_code, refused.json()["code"]) == (400, "invalid_idempotency_key")
