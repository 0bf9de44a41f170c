"""Customers of the web servers, who count the tokens that reach them."""

import os
import socket
from collections.abc import Iterator
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from random import Random
from urllib.parse import urlencode

from pgweir import OutcomeUnknown, Refused
from stress import world
from stress.clients.callers import Mix, run_threads
from stress.journal import Operation

_THREADS_A_SITE = 3
_LONG = int(4 / world.SECONDS_A_TOKEN)  # outlasts a report and a deploy's grace together
mix = Mix("readers")


def _tokens(op: Operation, site: Path, owner: str, count: int, reserve: int = 1) -> Iterator[None]:
    """Counts each token as it arrives. Raises unless they all do."""
    op.writes, op.delivered = 0, 0
    query = urlencode({"key": op.key, "owner": owner, "tokens": count, "reserve": reserve})
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(site))
            connection.sendall(f"GET /?{query} HTTP/1.0\r\n\r\n".encode())
            with closing(HTTPResponse(connection)) as response:
                response.begin()
                _require_admitted(response)
                for _ in response:
                    op.delivered += 1
                    yield
    except (OSError, HTTPException) as error:
        raise OutcomeUnknown("no response") from error
    if op.delivered < count:
        raise OutcomeUnknown("the stream was cut")


def _require_admitted(response: HTTPResponse) -> None:
    match response.status:
        case HTTPStatus.OK:
            return
        case HTTPStatus.PAYMENT_REQUIRED:
            raise Refused("out of credit")
        # uvicorn answers 500 to a request that it cancels in a deploy.
        case HTTPStatus.SERVICE_UNAVAILABLE | HTTPStatus.INTERNAL_SERVER_ERROR:
            raise OutcomeUnknown("not admitted")
    raise RuntimeError(response.status, response.read())


@mix.weight(12)
def short_stream(op: Operation, dice: Random, site: Path) -> None:
    list(_tokens(op, site, dice.choice(world.VIEWERS), dice.randint(1, 8)))


@mix.weight(4)
def long_stream(op: Operation, dice: Random, site: Path) -> None:
    list(_tokens(op, site, world.RICH_VIEWER, _LONG))


@mix.weight(1)
def unpaid_stream(op: Operation, dice: Random, site: Path) -> None:
    """With nothing to reserve, even an owner who has nothing is admitted."""
    list(_tokens(op, site, "viewer:penniless", dice.randint(1, 8), reserve=0))


@mix.weight(2)
def hang_up(op: Operation, dice: Random, site: Path) -> None:
    op.abandoned = 8
    next(_tokens(op, site, dice.choice(world.VIEWERS), 1 + op.abandoned))


if __name__ == "__main__":
    folder = Path(os.environ["STRESS_FOLDER"])
    run_threads(mix, [folder / site for site in world.SITES] * _THREADS_A_SITE)
