"""What stands between `pgweir console` and the other programs and web sites of this machine."""

import secrets

from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send


class SecretDoor:
    """Lets in a browser that has once been at `address`, and that names a loopback host."""

    def __init__(self, app: ASGIApp, port: int) -> None:
        self._app, self._secret, self._cookie = app, secrets.token_urlsafe(), f"pgweir_{port}"
        self.address = f"http://127.0.0.1:{port}/?secret={self._secret}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._turn_away(HTTPConnection(scope)) or self._app)(scope, receive, send)

    def _turn_away(self, request: HTTPConnection) -> Response | None:
        # Any port will do, since a tunnel may have another.
        if request.headers.get("host", "").partition(":")[0] not in ("127.0.0.1", "localhost"):
            return PlainTextResponse("The console answers only as 127.0.0.1 or localhost.", 400)
        if self._is_secret(request.query_params.get("secret", "")):
            response = RedirectResponse("/", 303)
            response.set_cookie(self._cookie, self._secret, httponly=True)
            return response
        if not self._is_secret(request.cookies.get(self._cookie, "")):
            return PlainTextResponse("Open the address that `pgweir console` printed.", 403)
        return None

    def _is_secret(self, given: str) -> bool:
        return secrets.compare_digest(given.encode(errors="replace"), self._secret.encode())
