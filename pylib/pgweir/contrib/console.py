"""The console as an ASGI application. It needs the `console` extra."""

import inspect
import secrets
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from urllib.parse import parse_qsl, quote, unquote

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import (
    HTMLResponse,
    PlainTextResponse,
    RedirectResponse,
    Response,
    StreamingResponse,
)
from starlette.types import Receive, Scope, Send

from pgweir import Weir, times
from pgweir.console import site
from pgweir.console.rendering import render
from pgweir.console.visits import Visit
from pgweir.db.sources import Database

__all__ = ["Console", "Operator"]

_TOKEN, _OUTCOME = "pgweir_csrf", "pgweir_outcome"
_LARGEST_FORM = 64 * 1024
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; img-src data:; form-action 'self'; "
        "base-uri 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


@dataclass(frozen=True)
class Operator:
    """Someone who may see the console."""

    name: str
    """Who it is, for the log of actions."""
    may_act: bool = False
    """Whether they may also add credit, retry jobs and so on."""


Authorize = Callable[[Request], Operator | Awaitable[Operator | None] | None]


class Console:
    """The operators' pages, to mount under any path. `database` is a `Weir`, or what one takes.

    `authorize` gets each Starlette request, and returns an `Operator`, or None to refuse it. It
    may be `async def`. Without it, everyone is refused. Times are shown in `time_zone`.
    """

    def __init__(
        self,
        database: Weir | Database | None = None,
        *,
        authorize: Authorize | None = None,
        time_zone: str = "UTC",
    ) -> None:
        self._weir = database if isinstance(database, Weir) else Weir(database)
        self._authorize, self._zone = authorize, times.zone(time_zone)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        try:
            response = await self._respond(Request(scope, receive))
        except HTTPException as refusal:
            response = PlainTextResponse(refusal.detail, refusal.status_code, refusal.headers)
        response.headers.update(_HEADERS)
        await response(scope, receive, send)

    async def _respond(self, request: Request) -> Response:
        operator = await self._operator_of(request)
        page = request.scope["path"].rpartition("/")[2] or "overview"
        if page == site.STYLE:
            return Response(site.style(), media_type="text/css")
        if not site.section_of(page):
            raise HTTPException(404, "There is no such page.")
        token = request.cookies.get(_TOKEN) or secrets.token_urlsafe()
        visit = Visit(
            page=page,
            fields=await _fields_of(request, page),
            weir=self._weir,
            transact=self._weir.run,
            actor=operator.name,
            may=lambda permission: operator.may_act is True or permission.startswith("view_"),
            address_of=lambda name: "./" if name == "overview" else name,
            zone=self._zone,
            csrf=(_TOKEN, token),
        )
        if not site.may_open(visit.may, page):
            raise HTTPException(403, "You may see the console, but not act in it.")
        response = await run_in_threadpool(_answer, request, visit)
        _set_cookie(request, response, _TOKEN, token)
        return response

    async def _operator_of(self, request: Request) -> Operator:
        if self._authorize is None:
            raise HTTPException(403, "The console refuses everyone until it is given `authorize`.")
        found = await run_in_threadpool(self._authorize, request)
        found = await found if inspect.isawaitable(found) else found
        if found and not isinstance(found, Operator):
            raise TypeError(f"authorize must return an Operator or None, not {type(found)}")
        if not found:
            raise HTTPException(403, "You may not see the console.")
        return found


async def _fields_of(request: Request, page: str) -> Mapping[str, str]:
    """The query, and the form of a POST that has come from one of our own pages."""
    if request.method in ("GET", "HEAD"):
        return dict(request.query_params)
    if request.method != "POST" or page not in site.ACTIONS:
        raise HTTPException(405)
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _LARGEST_FORM:
            raise HTTPException(413)
    form = dict(parse_qsl(body.decode(errors="replace")))
    given, expected = form.pop(_TOKEN, ""), request.cookies.get(_TOKEN)
    # A sibling site, or another port, can set our cookie. It cannot set this header.
    is_ours = request.headers.get("sec-fetch-site", "same-origin") == "same-origin"
    if not (is_ours and expected and secrets.compare_digest(given.encode(), expected.encode())):
        raise HTTPException(403, "Nothing was done: this form is not from the console. Reload it.")
    return {**request.query_params, **form}


def _answer(request: Request, visit: Visit) -> Response:
    answer = site.answer(visit, request.method == "POST")
    response: Response
    if isinstance(answer, site.Onward):
        response = RedirectResponse(answer.address, 303)
        _set_cookie(request, response, _OUTCOME, quote(answer.outcome), max_age=60)
    elif isinstance(answer, site.Shown):
        outcome = unquote(request.cookies.get(_OUTCOME, ""))
        page = render("document.html", visit, {"shown": answer, "outcome": outcome})
        response = HTMLResponse(page, answer.status)
        _set_cookie(request, response, _OUTCOME, "", max_age=0)
    else:
        response = StreamingResponse(answer, headers=site.CSV_HEADERS)
    return response


def _set_cookie(
    request: Request, response: Response, name: str, value: str, max_age: int | None = None
) -> None:
    """Without a path, a cookie belongs to the folder that the console is mounted at."""
    is_secure = request.url.scheme == "https"
    response.set_cookie(name, value, max_age, path=None, secure=is_secure, httponly=True)
