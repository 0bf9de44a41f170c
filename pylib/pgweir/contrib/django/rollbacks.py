"""A rollback that asks the permission of each move, on the row as it was before that move.

Only the database knows which moves a rollback undoes, and what it restores. So the permissions are
asked afterwards, before the commit.
"""

from pgweir.contrib.django.moves import Mover
from pgweir.contrib.django.refusals import trial
from pgweir.lifecycles.results import RollbackDenied, TransitionResult
from pgweir.lifecycles.subject import RollbackOptions


def roll_back(mover: Mover, key: str, options: RollbackOptions) -> TransitionResult:
    """Rolls a locked row back, or raises RollbackDenied, which must end the atomic block."""
    subject = mover.lifecycle.subject(key)
    if options.get("system"):
        return subject.rollback(**options)
    if options.get("to_history_id") is not None:
        _permit_later_moves(mover, key, options)
    result = subject.rollback(**options)
    for oldest in _undone(mover, key, result)[-1:]:
        _permit(mover, key, oldest)
    return result


def _permit_later_moves(mover: Mover, key: str, options: RollbackOptions) -> None:
    """A rollback of several moves skips the rows between them, so this steps through those."""
    subject = mover.lifecycle.subject(key)
    with trial(mover.alias):
        later = _undone(mover, key, subject.rollback(**options))[:-1]
    if any(map(mover.restricts, later)):
        with trial(mover.alias):
            for transition in later:
                subject.rollback(actor=options.get("actor"), reason=options.get("reason"))
                _permit(mover, key, transition)


def _undone(mover: Mover, key: str, result: TransitionResult) -> list[str]:
    """The transitions that a rollback undid, newest first. A replay undid none."""
    if result.replayed or result.history_id is None:
        return []
    [entry] = mover.lifecycle.subject(key).history(before=result.history_id + 1, limit=1)
    return list(entry.payload["transitions"])


def _permit(mover: Mover, key: str, transition: str) -> None:
    row = mover.stored([key])[key]
    if denials := mover.denials(row, transition, {}, conditions=False):
        message, details = mover.explain(row, "roll back", mover.state_of(row), denials)
        raise RollbackDenied(message, details | {"from_state": mover.target(transition)})
