"""What all clients share: choosing the next operation, and recording what came of it."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from itertools import count
from pathlib import Path
from random import Random
from typing import Any, TypeVar

from pgweir import (
    LockTimeout,
    OutcomeUnknown,
    QuotaExceeded,
    Refused,
    Unavailable,
    Weir,
    is_conflict,
)
from pgweir.db.options import ISOLATION_LEVELS
from pgweir.errors import sqlstate_of
from pgweir.types import SyncTransaction
from stress.journal import Operation, Outcome

F = TypeVar("F", bound=Callable[..., Any])

PAUSE_AFTER_FAULT = 0.1
_FAULTS = Unavailable, OutcomeUnknown, LockTimeout


class Mix:
    """A client's kinds of operation, each with how often it is chosen."""

    def __init__(self, client: str) -> None:
        self._client = client
        self.kinds: dict[str, Callable[..., Any]] = {}
        self._urn: list[str] = []

    def weight(self, weight: int) -> Callable[[F], F]:
        """Adds the decorated function, which takes an Operation, dice and something to call."""

        def add(function: F) -> F:
            kind = f"{self._client}: {function.__name__.replace('_', ' ')}"
            self.kinds[kind] = function
            self._urn += [kind] * weight
            return function

        return add

    def draw(self, dice: Random) -> str:
        """A kind, by weight."""
        return dice.choice(self._urn)


def in_transaction(
    function: Callable[[Operation, Random, SyncTransaction], None],
) -> Callable[[Operation, Random, Weir], None]:
    """Runs the operation as one transaction, at any isolation level."""

    @wraps(function)
    def run(op: Operation, dice: Random, weir: Weir) -> None:
        weir.run(partial(function, op, dice), isolation=dice.choice(ISOLATION_LEVELS))

    return run


class Caller:
    """One thread or task of a client."""

    def __init__(self, mix: Mix, number: int) -> None:
        journal, seed = sys.argv[1:]
        self._mix, self._parent = mix, os.getppid()
        self._name = f"{time.time_ns():d}.{os.getpid()}.{number}"
        self._journal = Path(journal).open("ab", buffering=0)  # noqa: SIM115
        self.dice = Random(f"{seed} {number}")
        # The first caller starts with one of each kind, so that a short run has the rare ones too.
        self._untried = list(mix.kinds) if number == 0 else []

    def operations(self) -> Iterator[Operation]:
        """Ends only if the process that started this one has gone."""
        for number in count():
            if os.getppid() != self._parent:
                return
            touring = self._untried and number % 2 == 0
            kind = self.dice.choice(self._untried) if touring else self._mix.draw(self.dice)
            yield Operation(kind, key=f"{self._name}-{number}")

    @contextmanager
    def recording(self, operation: Operation) -> Iterator[Callable[..., Any]]:
        """Gives the operation's function, and writes the block's outcome to the journal."""
        try:
            yield self._mix.kinds[operation.kind]
        except Exception as error:
            operation.outcome = _outcome_of(error, operation)
            operation.error = repr(error)[:300] if operation.outcome == "error" else None
        else:
            operation.outcome = "accepted"
            if operation.kind in self._untried:
                self._untried.remove(operation.kind)
        operation.ended_at = time.time()
        operation.append_to(self._journal)


def _outcome_of(error: Exception, operation: Operation) -> Outcome:
    if isinstance(error, TimeoutError):  # This is how a deadline's cancellation comes out.
        return "cancelled" if _is_only_cancellation(error) else "unknown"
    if isinstance(error, Refused) or sqlstate_of(error) == QuotaExceeded.sqlstate:
        # A ticket that lapsed during an outage may be settled for less than was used.
        return "unknown" if operation.used else "refused"
    if is_conflict(error):
        return "unknown" if operation.used else "aborted"
    if isinstance(error, _FAULTS):
        return "unknown"
    return "unknown" if getattr(error, "code", None) == "ticket_lapsed" else "error"


def _is_only_cancellation(error: BaseException | None) -> bool:
    """False if a fault also struck, and may have kept the caller from giving back what it took."""
    if error is None:
        return True
    return (
        not isinstance(error, _FAULTS)
        and _is_only_cancellation(error.__cause__)
        and _is_only_cancellation(error.__context__)
    )


def run_threads(mix: Mix, clients: Sequence[object], pause: float = 0) -> None:
    """Runs a thread for each client to call on. Returns as soon as one of them ends."""
    ended = threading.Event()

    def keep_calling(caller: Caller, client: object) -> None:
        try:
            for operation in caller.operations():
                with caller.recording(operation) as operate:
                    operate(operation, caller.dice, client)
                if operation.outcome in ("unknown", "error"):
                    time.sleep(PAUSE_AFTER_FAULT)
                elif pause:
                    time.sleep(pause)
        finally:
            ended.set()

    for number, client in enumerate(clients):
        threading.Thread(
            target=keep_calling, args=[Caller(mix, number), client], daemon=True
        ).start()
    ended.wait()
