"""Refusals as sentences for the admin's messages and forms."""

from collections.abc import Mapping

from django.db import DatabaseError
from django.forms import ValidationError

from pgweir.db import driver
from pgweir.errors import WeirError, is_conflict
from pgweir.lifecycles.results import Denied

REFUSALS = (DatabaseError, WeirError, ValidationError)
_MOST_NAMED = 5


def explain(error: Exception) -> str:
    """The sentence for a refusal. An error that is none of pgweir's is raised again."""
    if isinstance(error, ValidationError):
        return " ".join(error.messages)
    if is_conflict(error):
        return "Someone else changed this at the same time; try again."
    if isinstance(error, Denied):
        return "; ".join(denial.message for denial in error.denials)
    if ours := error if isinstance(error, WeirError) else driver.translated(error):
        return str(ours)
    raise error


def summary(label: str, done: int, refused: Mapping[str, list[str]]) -> str:
    """One message of bounded length for a bulk action. `refused` has the rows for each reason."""
    if not refused:
        return f"{label}: done for {done}."
    commonest = sorted(refused.items(), key=lambda item: -len(item[1]))
    reasons = [f"{why.rstrip('.')} ({_some(rows, ', ')})" for why, rows in commonest]
    count = sum(map(len, refused.values()))
    return f"{label}: done for {done}, refused for {count}: {_some(reasons, '; ')}."


def _some(items: list[str], separator: str) -> str:
    rest = len(items) - _MOST_NAMED
    return separator.join(items[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")
