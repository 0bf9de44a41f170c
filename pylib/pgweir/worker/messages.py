"""What the supervisor and a child say to each other. Each message is one line of JSON.

Every `since` is a reading of `time.monotonic()`, which all processes on a machine share.
"""

import json
from typing import Any, NamedTuple, get_args

from pgweir.worker.outcomes import Claim, Outcome


class Configure(NamedTuple):
    """The first message that a child gets."""

    concurrent: bool
    settings: dict[str, Any]


class Start(NamedTuple):
    """Run these jobs. Each claim has the `since` at which it was last asked for."""

    claims: list[Claim]


class Renewed(NamedTuple):
    """Every claim and lease in hand was renewed."""

    since: float


class Cancel(NamedTuple):
    """Stop this job, if it is still running."""

    job_id: int


class Exit(NamedTuple):
    """No more jobs will come."""


class Ready(NamedTuple):
    """The child has imported the application, and can take jobs with these names."""

    names: list[str]


class Done(NamedTuple):
    """These jobs have ended. A child that is `spent` asks to be replaced."""

    outcomes: list[tuple[int, Outcome]]
    spent: bool


class Progress(NamedTuple):
    """The latest progress of these jobs, each as JSON text."""

    values: list[tuple[int, str]]


class WatchLease(NamedTuple):
    """Renew this lease for the job."""

    job_id: int
    watch_id: int
    key: str
    token: int
    ttl: float
    since: float


class WatchTimeout(NamedTuple):
    """Kill the job if it outlasts this timeout."""

    job_id: int
    watch_id: int
    seconds: float
    since: float


class Unwatch(NamedTuple):
    """The block that had this lease or timeout has ended."""

    job_id: int
    watch_id: int


ToChild = Configure | Start | Renewed | Cancel | Exit
ToSupervisor = Ready | Done | Progress | WatchLease | WatchTimeout | Unwatch
Message = ToChild | ToSupervisor
_KINDS: dict[str, type[Message]] = {kind.__name__: kind for kind in get_args(Message)}


def encode(message: Message) -> bytes:
    """A JSON array of the message's class name and its fields, with a newline at the end."""
    return json.dumps([type(message).__name__, message]).encode() + b"\n"


def decode(line: bytes) -> Message:
    """The message that `encode` wrote. Tuples inside its fields come back as lists."""
    kind, fields = json.loads(line)
    return _KINDS[kind](*fields)
