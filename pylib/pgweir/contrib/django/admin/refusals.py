"""Refusals as sentences for the admin's messages and forms."""

from collections.abc import Iterator, Mapping
from typing import Any

from django.db import DatabaseError, IntegrityError
from django.forms import ValidationError
from django.utils.html import format_html, format_html_join
from psycopg.errors import ExclusionViolation, UniqueViolation

from pgweir.contrib.django.wording import Words
from pgweir.db import driver
from pgweir.errors import WeirError, is_conflict

REFUSALS = (DatabaseError, WeirError, ValidationError)
_MOST_NAMED = 1000


def explain(error: Exception, words: Words) -> str:
    """The sentence for a refusal. An error that is no refusal is raised again."""
    if isinstance(error, ValidationError):
        return " ".join(error.messages)
    if is_conflict(error):
        return "Someone else changed this at the same time; try again."
    if ours := error if isinstance(error, WeirError) else driver.translated(error):
        return words.refusal(ours)
    if isinstance(error, IntegrityError):
        return _broken_constraint(error, words.model)
    raise error


def _broken_constraint(error: IntegrityError, model: Any) -> str:
    name = getattr(getattr(error.__cause__, "diag", None), "constraint_name", None)
    for constraint in model._meta.concrete_model._meta.constraints:
        has_message = (
            constraint.violation_error_message != constraint.default_violation_error_message
        )
        if constraint.name == name and has_message:
            return str(constraint.get_violation_error_message())
    if isinstance(error.__cause__, UniqueViolation | ExclusionViolation):
        return f"That would clash with another {model._meta.verbose_name}."
    return "That would break one of the database's rules."


def summaries(label: str, refused: Mapping[str, list[str]]) -> Iterator[str]:
    """A message for each reason that a bulk action met, with the names of its rows."""
    for why, rows in sorted(refused.items(), key=lambda item: -len(item[1])):
        rest = [f"and {len(rows) - _MOST_NAMED} more"] if rows[_MOST_NAMED:] else []
        names = format_html_join(", ", "{}", ((row,) for row in rows[:_MOST_NAMED] + rest))
        yield format_html("{} was refused for {}. {}<br>{}", label, len(rows), why, names)
