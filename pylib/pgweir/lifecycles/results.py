"""What lifecycle calls return and raise."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from pgweir.db.call import build
from pgweir.errors import Refused, WeirError


@dataclass(frozen=True, slots=True)
class Denial:
    code: str
    message: str
    retry_at: datetime | None
    details: dict[str, Any]
    """The whole denial, with its figures."""


def denials_in(row: dict[str, Any]) -> list[Denial]:
    return [build(Denial, {"retry_at": None, **d, "details": d}) for d in row.get("denials", ())]


@dataclass(frozen=True, slots=True)
class TransitionResult:
    ok: bool
    from_state: str | None
    to_state: str | None
    version: int | None
    history_id: int | None
    replayed: bool
    denials: list[Denial]
    retry_at: datetime | None

    def __bool__(self) -> bool:
        return self.ok


@dataclass(frozen=True, slots=True)
class TransitionOption:
    transition: str
    to_state: str
    ok: bool
    denials: list[Denial]
    retry_at: datetime | None


@dataclass(frozen=True, slots=True)
class SubjectStatus:
    state: str
    entered_at: datetime
    version: int
    frozen: bool
    frozen_until: datetime | None
    frozen_reason: str | None
    expires_at: datetime | None


@dataclass(frozen=True, slots=True)
class HistoryEntry:
    history_id: int
    kind: str
    transition: str | None
    from_state: str | None
    to_state: str | None
    actor: str | None
    reason: str | None
    payload: Any
    system: bool
    version: int
    created_at: datetime


@dataclass(frozen=True, slots=True)
class Defined:
    lifecycle: str
    revision: int
    changed: bool


@dataclass(frozen=True, slots=True)
class Finding:
    severity: str
    path: str
    message: str


@dataclass(frozen=True, slots=True)
class Adoption:
    last_subject: str | None
    seen: int
    adopted: int


@dataclass(frozen=True, slots=True)
class Edge:
    transition: str
    from_state: str
    to_state: str
    run_by: str


class Denied(Refused):
    @property
    def denials(self) -> list[Denial]:
        return denials_in(self.details)

    @property
    def codes(self) -> list[str]:
        return [denial.code for denial in self.denials]


class TransitionDenied(Denied):
    sqlstate = "WR002"
    code = "transition_denied"


class RollbackDenied(Denied):
    sqlstate = "WR003"
    code = "rollback_denied"


class InvalidDefinition(WeirError):
    """`details["problems"]` has the `path` and `message` of each."""

    sqlstate = "WR102"


class DirectStateWrite(WeirError):
    sqlstate = "WR103"


class QuotaExceeded(WeirError):
    sqlstate = "WR104"


class QuotaScopeChanged(WeirError):
    sqlstate = "WR105"
