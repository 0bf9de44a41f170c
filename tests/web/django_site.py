"""A Django project in one file. It prints its port, and serves WSGI or ASGI on loopback."""

import asyncio
import os
import socket
import sys
import time
from pathlib import Path

import uvicorn
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.servers import basehttp
from django.core.wsgi import get_wsgi_application
from django.db import connection, transaction
from django.http import HttpResponse, JsonResponse, StreamingHttpResponse
from django.template import engines
from django.template.response import TemplateResponse
from django.urls import path
from django.utils.decorators import method_decorator
from django.views import View
from psycopg.conninfo import conninfo_to_dict

from pgweir import Weir
from pgweir.contrib.django import get_weir
from pgweir.contrib.django.decorators import Demand, metered, ticket_of

dsn = conninfo_to_dict(os.environ["PGWEIR_DSN"])
database = {"ENGINE": "django.db.backends.postgresql", "NAME": dsn.pop("dbname"), "OPTIONS": dsn}
settings.configure(
    DATABASES={"default": database | {"ATOMIC_REQUESTS": True}},
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["*"],
    TEMPLATES=[{"BACKEND": "django.template.backends.django.DjangoTemplates"}],
    MIDDLEWARE=[f"{__name__}.replacing"],
)
away = Weir(f"host={Path.cwd()}", pool_size=0, attempts=1)


def replacing(get_response):
    def middleware(request):
        response = get_response(request)
        return HttpResponse("replaced") if "replace" in request.GET else response

    return middleware


def demand(request):
    weir = get_weir()
    rates = {"calls": weir.rate_limit("calls", 100, "1 hour")}
    return Demand(weir.credits("ann"), 10, rates=rates, leases={"slot": 1})


async def async_demand(request):
    return Demand(away.credits("ann"), 10, leases={"slot": 1})


def plain(request):
    ticket_of(request).used += 3
    if "fail" in request.GET:
        raise RuntimeError("the model broke")
    return HttpResponse()


async def async_plain(request):
    response = plain(request)
    if "wait" in request.GET:
        await asyncio.Event().wait()
    return response


def deducting(request):
    get_weir().credits("ann").deduct(1)
    return plain(request)


def chunks(request):
    for _ in range(int(request.GET["n"])):
        ticket_of(request).used += 1
        yield b"t\n"
        time.sleep(0.005)


def stream(request):
    if "wait" in request.GET:
        ticket_of(request).used += 3
        connection.cursor().execute("select pg_advisory_xact_lock(1)")
    return StreamingHttpResponse(chunks(request))


async def async_stream(request):
    async def async_chunks():
        for chunk in chunks(request):
            yield chunk
            await asyncio.sleep(0)

    return StreamingHttpResponse(async_chunks())


class AsyncView(View):
    @method_decorator(metered(demand))
    async def get(self, request):
        return plain(request)


def by_address(request):
    rates = {"address": get_weir().rate_limit("address", 50, "1 hour")}
    return Demand(rates=rates, leases={"address": 1})


@method_decorator([metered(by_address), metered(demand)], name="dispatch")
class AsyncDispatch(View):
    async def get(self, request):
        return plain(request)


def template(request):
    def words():
        ticket_of(request).used += 3
        return "to be"

    return TemplateResponse(request, engines["django"].from_string("{{ words }}"), {"words": words})


def keyed(request):
    return Demand(get_weir().credits("ann"), idempotency_key=request.GET["key"])


def failing(request):
    def broken():
        raise RuntimeError("the model broke")

    match request.GET.get("by"):
        case "raising":
            broken()
        case "status":
            return HttpResponse(status=502)
        case "template":
            page = engines["django"].from_string("{{ broken }}")
            return TemplateResponse(request, page, {"broken": broken})
    return plain(request)


def second_payer(request):
    return Demand(get_weir().credits("ann"), 1)


def named(request):
    ticket_of(request, "outer").used += 1
    ticket_of(request, "inner").used += 4
    return HttpResponse()


def own_refusal(request, refusal):
    codes = [denial.code for denial in refusal.denials]
    return JsonResponse({"errors": codes}, status=refusal.status, headers=refusal.headers)


def route(url, view, demand=demand, **options):
    return path(url, transaction.non_atomic_requests(metered(demand, **options)(view)))


urlpatterns = [
    *(route(view.__name__, view) for view in (plain, async_plain, stream, async_stream)),
    path("atomic", metered(demand)(deducting)),
    route("async_demand", async_plain, async_demand),
    path("class", transaction.non_atomic_requests(AsyncView.as_view())),
    path("dispatch", transaction.non_atomic_requests(AsyncDispatch.as_view())),
    route("template", template),
    path("keyed", metered(keyed)(failing)),
    route("stacked", metered(demand, on_refusal=own_refusal)(plain), by_address),
    route("named", metered(second_payer, name="inner")(named), name="outer"),
    route("free", lambda _: HttpResponse(), lambda _: None),
    route("serving_by_default_client", plain, when_unavailable="serve"),
    route("refusing", plain, async_demand, weir=away),
    route("serving", plain, async_demand, weir=away, when_unavailable="serve"),
]

if sys.argv[1] == "wsgi":
    basehttp.run("127.0.0.1", 0, get_wsgi_application(), threading=True, on_bind=print)
else:
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1])
    uvicorn.Server(uvicorn.Config(get_asgi_application(), lifespan="off", access_log=False)).run(
        [listener]
    )
