"""A job's record as a TaskResult."""

import json
from datetime import datetime
from typing import Any

from django.conf import settings
from django.utils import timezone
from django.utils.module_loading import import_string

from pgweir.compat.django_tasks import base, normalize_json, update
from pgweir.jobs.records import JobRecord

_STATUSES = {"pending": "READY", "running": "RUNNING", "completed": "SUCCESSFUL"}


def as_json(value: Any) -> Any:
    """The value after the trip through JSON that Django documents: a tuple is then a list."""
    return json.loads(json.dumps(normalize_json(value)))


def task_at(path: str) -> Any:
    """Raises ImportError unless the path leads to a Task, so a job can run nothing else."""
    if not isinstance(task := import_string(path), base.Task):
        raise ImportError(f"{path} is not a task")
    return task


def result_of(job: JobRecord, alias: str, task: Any = None) -> Any:
    """The result of a task's job. A cancelled or skipped one has failed."""
    task = task or task_at(job.args["task"]).using(
        priority=job.priority,
        queue_name=job.queue,
        run_after=local(job.args.get("run_after")),
        backend=alias,
    )
    runs = [(error.get("worker"), error.get("started_at")) for error in job.errors]
    if job.status in ("running", "completed"):
        runs.append((job.worker, job.started_at))
    errors = [(error.get("exception", "pgweir.JobLost"), error["error"]) for error in job.errors]
    is_lost = job.status == "completed" and job.reason  # Its value could not be stored.
    if is_lost or job.status in ("cancelled", "skipped"):
        errors.append(("pgweir.JobNotCompleted", job.reason))
    result = base.TaskResult(
        task=task,
        id=str(job.job_id),
        status=base.TaskResultStatus("FAILED" if is_lost else _STATUSES.get(job.status, "FAILED")),
        enqueued_at=local(job.created_at),
        started_at=local(runs[0][1] if runs else job.started_at),
        last_attempted_at=local(job.started_at),
        finished_at=local(job.finished_at),
        args=job.args.get("args", []),
        kwargs=job.args.get("kwargs", {}),
        backend=alias,
        errors=[base.TaskError(exception_class_path=path, traceback=text) for path, text in errors],
        worker_ids=[worker for worker, _ in runs],
    )
    update(result, return_value=job.result)
    return result


def local(moment: datetime | str | None) -> datetime | None:
    """A time as the project has them: naive, without USE_TZ."""
    if isinstance(moment, str):
        moment = datetime.fromisoformat(moment)
    return moment if moment is None or settings.USE_TZ else timezone.make_naive(moment)
