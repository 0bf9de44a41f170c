"""Erasing personal data from the ledger and from history."""

from collections.abc import Sequence

from pgweir.calls.call import Call, call, scalar
from pgweir.calls.group import CallGroup, E, operation
from pgweir.calls.keys import Key


class RedactionCalls(CallGroup[E]):
    """Each call is the installing role's, is logged, and returns how many rows it changed."""

    @operation
    def redact_credits(self, owner: Key, *, keep: Sequence[str] | None = None) -> Call[int]:
        """Blanks the descriptions and metadata of an owner's entries and holds.

        Amounts stay, and so do the metadata keys in `keep`.
        """
        return call("redact_credits", scalar, owner, keep=keep)

    @operation
    def redact_subject(self, lifecycle: str, subject: Key) -> Call[int]:
        """Blanks the reasons, payloads, snapshots and errors that are kept about a subject.

        A move that loses its snapshots can no longer be rolled back.
        """
        return call("redact_subject", scalar, lifecycle, subject)

    @operation
    def redact_actor(self, actor: Key) -> Call[int]:
        """The same for what an actor did in every lifecycle. It reads all of history."""
        return call("redact_actor", scalar, actor)
