"""What the clients were told. It is kept in a file, where no crash of a server can reach it."""

import re
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from io import RawIOBase
from typing import BinaryIO, Literal

Outcome = Literal["accepted", "refused", "cancelled", "aborted", "unknown", "error"]
"""A refused or aborted operation wrote nothing. An unknown one was cut short by a fault."""


@dataclass
class Operation:
    """One line of the journal. The table `journal` has these columns, in this order."""

    kind: str
    key: str
    """Unique. The operation's rows bear it, so that the audit can find them."""
    outcome: Outcome = "unknown"
    writes: int = 1
    """How many rows bear the key, if it is accepted."""
    used: int | None = None
    """What a hold or a ticket must be settled for, even if cancelled, or late usage booked at."""
    limit_key: str | None = None
    """A rate limit that it hit, a lease that it held from `since` to `until`, or a customer."""
    hits: int = 0
    since: float | None = None
    until: float | None = None
    delivered: int | None = None
    """How many tokens of a stream arrived."""
    abandoned: int = 0
    """How many more had been ordered when the reader hung up."""
    happened_at: datetime | None = None
    """The time of a payment provider's event."""
    error: str | None = None
    ended_at: float | None = None

    def append_to(self, journal: RawIOBase) -> None:
        """Writes it as a line for COPY. One write keeps the lines of several processes apart."""
        self.error = self.error and re.sub(r"[\s\\]+", " ", self.error)
        cells = (r"\N" if value is None else str(value) for value in vars(self).values())
        journal.write("\t".join(cells).encode() + b"\n")


class Counts:
    """The journal's operations by kind and outcome. Each `update` reads only what is new."""

    def __init__(self, journal: BinaryIO) -> None:
        self._journal, self._unfinished = journal, b""
        self.by_kind: dict[str, Counter[str]] = {}
        self.by_outcome: Counter[str] = Counter()

    def update(self) -> None:
        """Counts the lines that have been finished since the last call."""
        *lines, self._unfinished = (self._unfinished + self._journal.read()).split(b"\n")
        for line in lines:
            kind, _, outcome, _ = line.decode().split("\t", 3)
            self.by_kind.setdefault(kind, Counter())[outcome] += 1
            self.by_outcome[outcome] += 1

    def answered(self) -> int:
        """Leaves out the calls that failed, of which an outage makes as many as it has time for."""
        return sum(self.by_outcome[outcome] for outcome in ("accepted", "refused", "cancelled"))

    def has_tried(self, kind: str) -> bool:
        """Whether an operation of this kind has been accepted, or has shown that it cannot be."""
        return not self.by_kind.get(kind, Counter()).keys().isdisjoint({"accepted", "error"})
