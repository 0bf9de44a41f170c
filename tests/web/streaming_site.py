"""One streaming service in each framework, for a server of its own process group to import."""

import asyncio
import os
import re
import signal
import threading
import time
from pathlib import Path

from pgweir import AsyncWeir, Weir
from pgweir.contrib.asgi import AdmissionMiddleware, Demand, ShutdownMiddleware, ticket_of

OWNER, SECONDS_A_TOKEN, POOL_SIZE = os.environ["OWNER"], 0.02, 2
WAIT_FOR_THE_TEST = "select pg_advisory_xact_lock_shared(1)"

last_resort = threading.Timer(90, os.killpg, [os.getsid(0), signal.SIGKILL])
last_resort.daemon = True
last_resort.start()


def demand_of(weir, query):
    if "stream" not in query:
        return None
    return Demand(weir.credits(OWNER), 10, spender=[query["stream"]], leases={OWNER: 100})


async def tokens(ticket, count):
    for _ in range(count):
        await asyncio.sleep(SECONDS_A_TOKEN)
        ticket.used += 1
        yield "t\n"


def with_routes(app, weir):
    from fastapi import Request
    from fastapi.responses import StreamingResponse

    @app.get("/tokens")
    async def stream(request: Request, count: int):
        return StreamingResponse(tokens(ticket_of(request), count))

    @app.get("/hog")
    async def hog():
        await weir.run(lambda tx: tx.connection.execute(WAIT_FOR_THE_TEST))

    return app


def manual():
    """The first example of the manual, as it stands there, with a longer stream."""
    page = (Path(__file__).parents[2] / "docs" / "web.md").read_text()
    example = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], example)
    return with_routes(example["app"], example["weir"])


def fastapi():
    from fastapi import FastAPI, Request

    def demand(scope, receive):
        return demand_of(weir, Request(scope).query_params)

    app, weir = FastAPI(), AsyncWeir(pool_size=POOL_SIZE)
    app.add_middleware(AdmissionMiddleware, weir=weir, demand=demand)
    return with_routes(app, weir)


urlpatterns = []


def set_up_django():
    from django.conf import settings
    from django.http import HttpResponse, StreamingHttpResponse
    from django.urls import path

    from pgweir.contrib.django import decorators

    def sync_tokens(ticket, count):
        for _ in range(count):
            time.sleep(SECONDS_A_TOKEN)
            ticket.used += 1
            yield "t\n"

    def stream(request):
        make = tokens if hasattr(request, "scope") else sync_tokens
        return StreamingHttpResponse(make(decorators.ticket_of(request), int(request.GET["count"])))

    def hog(request):
        weir.run(lambda tx: tx.connection.execute(WAIT_FOR_THE_TEST))
        return HttpResponse()

    settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"])
    weir = Weir(pool_size=POOL_SIZE)
    metered = decorators.metered(lambda request: demand_of(weir, request.GET), weir=weir)
    urlpatterns.extend([path("tokens", metered(stream)), path("hog", hog)])


def django_wsgi():
    from django.core.wsgi import get_wsgi_application

    set_up_django()
    return get_wsgi_application()


def django_asgi():
    from django.core.asgi import get_asgi_application

    set_up_django()
    return ShutdownMiddleware(get_asgi_application())
