"""A job as it is read from the queue."""

import json
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any, Literal

from pgweir.calls.call import Rows, build, scalars

JobStatus = Literal["pending", "running", "completed", "skipped", "cancelled", "buried"]
"""Where a job stands. A buried job has failed for good, and waits for an operator."""


@dataclass(frozen=True, slots=True)
class JobRecord:
    """A job as the queue has it.

    SQL can store JSON that Python cannot handle, such as a thousand nested lists. Such `args`,
    `result` or `progress` is given as `{"unparsed_json": text}`.

    Arguments, keys, reasons, errors, results and progress are empty or None unless the job is your
    role's, or you have the manage level.
    """

    job_id: int
    """Its id. Newer jobs have higher ones."""
    job: str
    """The name that it was enqueued under."""
    args: dict[str, Any]
    """Its arguments, by name."""
    queue: str
    """The queue that it is in."""
    status: JobStatus
    """Where it stands. A job that waits for a limit or a retry is pending."""
    priority: int
    """Higher runs first."""
    attempts: int
    """How many attempts it has spent, the running one included."""
    max_attempts: int | None
    """How many it may spend. None until its first claim, if that was left to the worker."""
    run_at: datetime
    """For a pending job, the earliest that it can start."""
    created_at: datetime
    """When it was enqueued."""
    finished_at: datetime | None
    """When it was completed, skipped, cancelled or buried."""
    dedupe_key: str | None
    """The key that folds other calls into it while it waits."""
    worker: str | None
    """The name of the worker that claimed it."""
    reason: str | None
    """Why it was skipped or deferred, or why its result was not stored."""
    last_error: str | None
    """The text of its latest failure."""
    errors: list[dict[str, Any]]
    """Its last twenty failures."""
    result: Any
    """What it returned, as JSON, once it has completed."""
    progress: Any
    """The last that its latest run reported, as JSON."""
    cancel_requested: bool
    """Whether it was cancelled. If it is still running, its worker has yet to stop it."""
    started_at: datetime | None = None
    """When its latest run began."""
    waiting_for: str | None = None
    """What a pending job waits for, in a few words, such as "its next attempt"."""
    group_id: int | None = None
    """The group that it is a member of."""


_DOCUMENTS = {"args": "args", "result": "return_value", "progress": "progress"}  # field: column
_MAX_DEPTH = 200  # copying or printing a document takes several of Python's 1,000 frames a level

COLUMNS = ", ".join(
    f"cast({_DOCUMENTS[name]} as text) as {name}" if name in _DOCUMENTS else name
    for name in (field.name for field in fields(JobRecord))
)
"""What to select from `weir.jobs`. Documents come as text, so that a bad one spoils no page."""


def job_records(rows: Rows) -> list[JobRecord]:
    """Decodes rows of `COLUMNS`."""
    return [build(JobRecord, row | _documents_of(row)) for row in scalars(rows)]


def _documents_of(row: dict[str, Any]) -> dict[str, Any]:
    return {name: _parsed(row[name] or ("{}" if name == "args" else "null")) for name in _DOCUMENTS}


def _parsed(text: str) -> Any:
    try:
        document = json.loads(text)
    except (RecursionError, ValueError):  # too deep, or a number with thousands of digits
        return {"unparsed_json": text}
    return {"unparsed_json": text} if _nests_beyond(document, _MAX_DEPTH) else document


def _nests_beyond(value: object, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_nests_beyond(item, depth - 1) for item in items)
