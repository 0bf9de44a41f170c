"""Tells a server that cannot be reached from one that is busy, full or refuses a login.

Customers can bring those about, so none of them may earn service without admission.
"""

import asyncio
import math
import socket
import threading
import time
from concurrent.futures import Future
from typing import Any, Literal, get_args
from weakref import WeakKeyDictionary, WeakSet

import psycopg
from psycopg.conninfo import conninfo_attempts, make_conninfo
from psycopg.pq import Conninfo, PGconn, Ping

from pgweir.calls.values import unfit
from pgweir.db.sources import Source
from pgweir.db.waiting import TASKS
from pgweir.errors import OutcomeUnknown, Unavailable, is_overload
from pgweir.forks import after_fork

WhenUnavailable = Literal["refuse", "serve"]
_CONNECT_SECONDS = 2  # the least that libpq takes
_FRESH_SECONDS = 1
_ADDRESS = {"host", "hostaddr", "port", "connect_timeout"}
# What is sent without TLS must tell nothing of the client's own login.
_STRANGER = dict.fromkeys(["user", "password", "dbname"], "pgweir_ping") | {"sslmode": "disable"}


def checked_policy(when_unavailable: WhenUnavailable) -> WhenUnavailable:
    """Raises InvalidArgument for a misspelt policy at startup, and not in the first outage."""
    if when_unavailable not in get_args(WhenUnavailable):
        raise unfit("when_unavailable", "must be 'refuse' or 'serve'")
    return when_unavailable


def is_outage(error: Exception | None, source: Source) -> bool:
    """Whether a call failed with this error because its server cannot be reached.

    Without an error, whether an outage still lasts, so that a call would only waste time.
    """
    if not _may_be_away(error, source):
        return False
    return (_fresh_look(source) or _new_look(source, source())).is_away.result()


async def is_outage_async(error: Exception | None, source: Source) -> bool:
    """The same for asyncio."""
    if not _may_be_away(error, source):
        return False
    look = _fresh_look(source) or _new_look(source, await source.parameters(TASKS))
    return await asyncio.wrap_future(look.is_away)


def _may_be_away(error: Exception | None, source: Source) -> bool:
    if error is None:
        return source in _were_away
    if not isinstance(error, Unavailable | OutcomeUnknown):
        return False
    return not is_overload(error)


class _Look:
    """One try at reaching a server, in a thread. All who ask meanwhile, or just after, share it."""

    def __init__(self, source: Source, parameters: dict[str, Any]) -> None:
        self.is_away: Future[bool] = Future()
        self.is_away.set_running_or_notify_cancel()  # so that no waiter can cancel it
        self.stale_at = math.inf
        threading.Thread(None, self._run, "pgweir-ping", [source, parameters], daemon=True).start()

    def _run(self, source: Source, parameters: dict[str, Any]) -> None:
        is_away = False
        try:
            is_away = _is_away(parameters)
        finally:
            (_were_away.add if is_away else _were_away.discard)(source)
            self.stale_at = time.monotonic() + _FRESH_SECONDS
            self.is_away.set_result(is_away)


_looks: WeakKeyDictionary[Source, _Look] = WeakKeyDictionary()
_were_away: WeakSet[Source] = WeakSet()  # at the last look
_starting = threading.Lock()
after_fork(_looks.clear)


def _fresh_look(source: Source) -> _Look | None:
    look = _looks.get(source)
    return look if look and time.monotonic() < look.stale_at else None


def _new_look(source: Source, parameters: dict[str, Any]) -> _Look:
    with _starting:
        look = _looks[source] = _fresh_look(source) or _Look(source, parameters)
    return look


def _is_away(parameters: dict[str, Any]) -> bool:
    try:
        socket.socket().close()
    except OSError:  # This process has run out of sockets, which says nothing about the server.
        return False
    keywords = {option.keyword.decode() for option in Conninfo.get_defaults()}
    options = {name: value for name, value in parameters.items() if name in keywords}
    try:
        hosts = conninfo_attempts(options | {"connect_timeout": _CONNECT_SECONDS})
    except psycopg.OperationalError:  # No name resolves.
        return True
    return not any(map(_answers, hosts))


def _answers(options: dict[str, Any]) -> bool:
    # A ping stops every thread of Python while it waits, so it is not sent to a silent host.
    try:
        psycopg.connect(make_conninfo("", **options)).close()
    except psycopg.errors.ConnectionTimeout:
        return False
    except psycopg.OperationalError:
        answer = _ping(options)
        if answer != Ping.NO_RESPONSE:  # One that is full, or wants another password, says OK.
            return answer != Ping.REJECT  # It is starting or stopping.
        # Failed TLS looks like no response too.
        address = {name: options[name] for name in options.keys() & _ADDRESS}
        return _ping(address | _STRANGER) == Ping.OK
    return True


def _ping(options: dict[str, Any]) -> int:
    return PGconn.ping(make_conninfo("", **options).encode())
