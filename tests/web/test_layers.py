"""Several middlewares on one request, WebSockets, and the lifespan."""

import asyncio

import pytest
from fastapi import FastAPI, Request, WebSocket
from fastapi.responses import PlainTextResponse
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from pgweir import AsyncWeir, InvalidArgument
from pgweir.contrib.asgi import AdmissionMiddleware, Demand, ShutdownMiddleware, ticket_of
from tests.web.serving import is_all_settled, serving


@pytest.fixture
def account(weir):
    account = weir.credits("ann")
    account.add(100)
    return account


def layer(app, demand, weir=None, **options):
    return AdmissionMiddleware(app, weir=weir or AsyncWeir(), demand=lambda *_: demand, **options)


def site():
    app = FastAPI()

    @app.get("/")
    async def plain(request: Request, name: str | None = None):
        try:
            ticket_of(request, name).used += 3
        except InvalidArgument as error:
            return error.code

    @app.websocket("/")
    async def echo(socket: WebSocket):
        await socket.accept()
        async for text in socket.iter_text():
            if text == "bye":
                await socket.close()
                return
            if text != "free":
                ticket_of(socket).used += 1
            await socket.send_text(text)

    return app


@pytest.mark.parametrize("order", [1, -1], ids=["payer inside", "payer outside"])
def test_stacked_layers_keep_their_tickets_and_add_their_headers(weir, account, db, order):
    address, calls = (weir.rate_limit(key, 9, "1 hour") for key in ("address", "calls"))
    paying = Demand(account, 10, rates={"calls": calls})
    inner, outer = [paying, Demand(rates={"address": address})][::order]
    with serving(layer(layer(site(), inner), outer)) as client:
        response = client.get("/")
    assert set(response.headers["RateLimit-Policy"].split(", ")) == {
        '"address";q=9;w=3600',
        '"calls";q=9;w=3600',
    }
    assert account.balance() == 97
    assert is_all_settled(db)


def test_two_payers_need_names(weir, account):
    (team := weir.credits("team")).add(100)
    app = layer(layer(site(), Demand(account), name="user"), Demand(team), name="team")
    with serving(app) as client:
        answers = [client.get(f"/{query}").json() for query in ("", "?name=other", "?name=team")]
    assert answers == ["ambiguous_ticket", "not_metered", None]
    assert (account.balance(), team.balance()) == (100, 97)


def test_an_inner_refusal_takes_nothing_from_the_outer_layer(weir, account):
    tokens = weir.rate_limit("tokens", 100, "1 hour")
    outer = Demand(account, 10, rates={"t": (tokens, 40)}, leases={"a": 1}, idempotency_key="k")
    rival = weir.try_admit(leases={"b": 1})
    with serving(layer(layer(site(), Demand(leases={"b": 1})), outer)) as client:
        refused = client.get("/")
        assert (refused.status_code, refused.headers["RateLimit"]) == (429, '"t";r=100;t=1')
        assert (account.available(), tokens.check().remaining) == (100, 100)
        weir.settle_admission(rival.ticket)
        assert client.get("/").status_code == 200


def talking(client):
    return connect(f"ws://127.0.0.1:{client.base_url.port}/", proxy=None)


def test_websockets_are_not_metered_unless_asked_for(weir):
    app = AdmissionMiddleware(site(), weir=AsyncWeir(), demand=lambda *asked: Request(*asked))
    with serving(app, ws="websockets-sansio") as client, talking(client) as socket:
        socket.send("free")
        assert socket.recv() == "free"


@pytest.mark.parametrize("last", ["bye", "free"], ids=["server closes", "client closes"])
def test_a_websocket_is_billed_and_holds_its_slot(weir, account, last):
    def on_refusal(scope, refusal):
        return PlainTextResponse(refusal.code, refusal.status) if last == "bye" else None

    rates = {"calls": weir.rate_limit("calls", 9, "1 hour")}
    demand = Demand(account, 10, rates=rates, leases={"slot": 1})
    app = layer(site(), demand, websockets=True, on_refusal=on_refusal)
    with serving(app, ws="websockets-sansio") as client, talking(client) as socket:
        assert socket.response.headers["RateLimit"].startswith('"calls";r=8;')
        for word in ("to", "be"):
            socket.send(word)
            assert socket.recv() == word
        with pytest.raises(InvalidStatus) as refused, talking(client):
            pass
        socket.send(last)
    assert refused.value.response.status_code == 429
    assert b"lease_held" in refused.value.response.body
    assert account.balance() == account.available() == 98
    assert weir.check_admission(leases={"slot": 1})


async def through_a_lifespan(app):
    """The steps that the application answers."""
    events, sent = ["lifespan.startup", "lifespan.shutdown"], []

    async def receive():
        return {"type": events.pop(0)}

    async def send(message):
        sent.append(message["type"].removeprefix("lifespan."))

    await app({"type": "lifespan"}, receive, send)
    return sent


async def raises_at_once(scope, receive, send):
    raise ValueError("only HTTP")


async def reads_and_raises(scope, receive, send):
    (await receive())["body"]


async def returns_at_once(scope, receive, send):
    pass


@pytest.mark.parametrize("app", [raises_at_once, reads_and_raises, returns_at_once, FastAPI()])
def test_any_application_gets_a_lifespan(weir, app):
    sent = asyncio.run(through_a_lifespan(layer(layer(app, None), None)))
    assert sent == ["startup.complete", "shutdown.complete"]


def test_a_failed_startup_stays_failed(weir):
    async def failing(scope, receive, send):
        await receive()
        await send({"type": "lifespan.startup.failed"})

    assert asyncio.run(through_a_lifespan(layer(failing, None))) == ["startup.failed"]


def test_a_shutdown_reports_the_clients_other_tickets_and_leaves_them_open(account, db):
    async def main():
        async with AsyncWeir() as weir, weir.admit(account, 10) as ticket:
            ticket.used = 4
            await through_a_lifespan(ShutdownMiddleware(layer(site(), None, weir)))
            assert db.value("select status || reported from weir.tickets") == "open4"

    asyncio.run(main())


def test_a_shutdown_ends_a_mounted_request_that_will_not_stop(weir, account):
    async def main():
        async def endless(scope, receive, send):
            ticket_of(scope).used = 4
            started.set()
            await asyncio.Event().wait()

        started, parent = asyncio.Event(), FastAPI()
        parent.mount("/", layer(endless, Demand(account, 10, leases={"slot": 1})))
        app = ShutdownMiddleware(parent)
        scope = {"type": "http", "method": "GET", "path": "/", "headers": [], "query_string": b""}
        request = asyncio.create_task(app(scope, None, None))
        await started.wait()
        await through_a_lifespan(app)
        assert account.balance() == account.available() == 96
        assert weir.check_admission(leases={"slot": 1})
        request.cancel()

    asyncio.run(main())
