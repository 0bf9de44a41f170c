"""Every action is first a question, which shows its target as it is now, and then a press.

The press carries the time of its question and the number of actions that the target had had, so
one that comes late, twice, or after a colleague's changes nothing.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from pgweir.calls.call import call, nothing
from pgweir.calls.group import executor_of
from pgweir.console.readers import Client, Row
from pgweir.console.visits import Visit
from pgweir.errors import InvalidArgument
from pgweir.text import printable

log = logging.getLogger("pgweir.console")
_LIFETIME = timedelta(minutes=15)
_LAST_ACTION = """
    select * from weir.operator_actions where topic = $1 and target = $2
    order by number desc limit 1"""


@dataclass(frozen=True)
class Question:
    """An action that has been worked out, and not yet done."""

    title: str
    text: str
    """What it will do."""
    target: tuple[str, str]
    """Its topic and target in the log."""
    back: str
    """The address that it returns to."""
    work: Callable[[], str]
    """Does it, and returns a sentence on what happened."""
    is_final: bool = False
    """It cannot be undone."""
    amount: tuple[str, str | None] | None = None
    """For credit: the amount, which may be changed, and its currency. It needs a reason."""


Ask = Callable[[Visit], Question]


def last_action(visit: Visit, question: Question) -> Row | None:
    """The newest row in the log of operators' actions on the question's target, if any."""
    return next(iter(visit.rows(_LAST_ACTION, *question.target)), None)


def asked_at(visit: Visit) -> datetime:
    """When the question of a press was shown."""
    try:
        return datetime.fromisoformat(visit.text("asked_at")).astimezone(UTC)
    except (OverflowError, ValueError):
        raise InvalidArgument("this press does not say when it was asked for") from None


def press(visit: Visit, ask: Ask) -> tuple[Question, str]:
    """Does the action and logs it, or else raises and changes nothing."""

    def act(weir: Client) -> tuple[Question, str]:
        inside = replace(visit, weir=weir)
        question, seen = ask(inside), visit.number("seen") or 0
        if (last := last_action(inside, question)) and last["number"] != seen:
            raise InvalidArgument(f"{last['actor']} has acted on this since you were asked")
        if inside.now - asked_at(visit) > _LIFETIME:
            raise InvalidArgument("the page had been open for a long time, so look at it again")
        if question.amount and question.amount[0] != visit.text("asked_amount"):
            raise InvalidArgument("you changed the amount, so check it and press again")
        outcome = question.work()
        record = call("record_action", nothing, *question.target, seen + 1, visit.actor, outcome)
        executor_of(weir).run(record)
        return question, outcome

    question, outcome = visit.transact(act)
    log.warning("%s: %s", printable(visit.actor), printable(outcome))
    return question, outcome
