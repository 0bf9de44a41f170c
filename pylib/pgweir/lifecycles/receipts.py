"""Applying a transition so that its rate limit hits stay spent, whatever becomes of the move.

The first call applies it, or keeps its locks and asks for a receipt. The hits are then spent on a
side connection, and the first call is made again with their receipt.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from pgweir.calls.call import Call, Decoder, Dialogue, Rows, call, scalar, side_call
from pgweir.lifecycles.results import TransitionResult

T = TypeVar("T")
Row = dict[str, Any]
Steps = Generator[Call[Any], Any, T]
without_hits: set[tuple[str, str]] = set()
"""The lifecycles' transitions that had no rate limits when last applied. It is only a hint."""


@dataclass(slots=True)
class Applying:
    """One use of `Subject.apply`. `answer` makes its result from the last row, or raises."""

    lifecycle: str
    subject: str
    transition: str
    named: dict[str, Any]
    answer: Callable[[Row], TransitionResult]

    def start(self) -> Call[TransitionResult] | Dialogue[TransitionResult]:
        """One statement if no hits are expected. Else a transaction, which keeps the locks."""
        if self.named.get("system") or (self.lifecycle, self.transition) in without_hits:
            return self._attempt(self._decode_alone, require_receipt=True)
        first = self._attempt(scalar, require_receipt=True)
        return Dialogue(partial(self._under_lock, first), first.repeatable)

    def _attempt(self, decode: Decoder[T], **more: object) -> Call[T]:
        arguments = self.lifecycle, self.subject, self.transition
        return call("try_apply_transition", decode, *arguments, **self.named | more)

    def _under_lock(self, first: Call[Row]) -> Steps[TransitionResult]:
        row = yield first
        if _is_denied_as(row, "receipt_required"):
            row = yield from self._with_receipt(row)
        elif row["ok"] and not row["replayed"]:
            without_hits.add((self.lifecycle, self.transition))
        return self.answer(row)

    def _with_receipt(self, denied: Row) -> Steps[Row]:
        signed = denied["denials"][0]["subject"], self.transition, self.named.get("actor")
        version = denied["version"]
        spending = call("try_spend_transition_hits", scalar, self.lifecycle, *signed, version)
        hits: Row = yield side_call(spending, once=True)
        if not hits["ok"]:
            return denied | hits
        row: Row = yield self._attempt(scalar, receipt=hits["receipt"], expected_version=version)
        return row

    def _decode_alone(self, rows: Rows) -> TransitionResult | Dialogue[TransitionResult]:
        row = scalar(rows)
        if not _is_denied_as(row, "receipt_required"):
            return self.answer(row)
        without_hits.discard((self.lifecycle, self.transition))
        first = self._attempt(scalar, require_receipt=True)
        return Dialogue(partial(self._after_new_limit, row, first), first.repeatable)

    def _after_new_limit(self, denied: Row, first: Call[Row]) -> Steps[TransitionResult]:
        """The denied call may have had a transaction to itself, so the subject may have moved."""
        row = yield from self._with_receipt(denied)
        if _is_denied_as(row, "stale_version"):
            return (yield from self._under_lock(first))
        return self.answer(row)


def _is_denied_as(row: Row, code: str) -> bool:
    """Whether the first denial is pgweir's own of this code. A guard may return any code."""
    first = row["denials"][0] if row["denials"] else {}
    return first.get("code") == code and "guard" not in first
