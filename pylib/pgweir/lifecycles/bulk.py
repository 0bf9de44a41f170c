"""The options and results of one transition for many subjects."""

from collections.abc import Mapping
from typing import Any

from pgweir.calls.call import Rows, scalars
from pgweir.calls.keys import Key
from pgweir.denials import with_denials
from pgweir.lifecycles.results import SubjectResult, TransitionDenied
from pgweir.lifecycles.subject import Audit


class BatchOptions(Audit, total=False):
    """The keyword arguments of `Lifecycle.apply_many`. Each holds for every subject."""

    payload: Any
    """Any JSON. It is kept in history, and given to guards and hooks."""
    changes: Mapping[str, Any] | None
    """Other columns to set in the same write. Guards see the row with them, and limits without."""
    system: bool
    """Makes it a system call, which needs the manage level."""
    idempotency_key: Key | None
    """A repeat replays the subjects that moved under this key, and tries the others again."""


def batch_results(rows: Rows, lifecycle: str, transition: str, atomic: bool) -> list[SubjectResult]:
    """Decodes a batch, or raises the first refusal of an atomic one."""
    results = scalars(rows)
    for position, row in enumerate(results, start=1):
        if atomic and row["denials"]:
            causes = "; ".join(denial["message"] for denial in row["denials"])
            action = f"apply {transition!r} to {lifecycle} {row['subject']!r}"
            message = f"subject {position}: cannot {action}: {causes}"
            raise TransitionDenied(message, row | {"position": position})
    return [with_denials(SubjectResult, row) for row in results]
