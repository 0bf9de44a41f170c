"""The jobs that run tasks, with the signals that Django sends around each."""

import traceback
from typing import Any

from django.utils import timezone

from pgweir.compat.django_tasks import base, signals, update
from pgweir.contrib.django.tasks.results import as_json, result_of, task_at
from pgweir.jobs.records import JobRecord
from pgweir.middleware.context import Defer, current_job
from pgweir.worker.outcomes import class_path, is_final, next_look


class Runner:
    """Its two methods are a backend's jobs. A failure sends `task_finished` only if it is final."""

    def __init__(self, backend: Any) -> None:
        self._backend, self._sender = backend, type(backend)

    def run(self, task: str, args: Any = (), kwargs: Any = None, run_after: Any = None) -> Any:
        job: Any = current_job()
        result = self._result(record := job.weir.get_job(job.job_id))
        signals.task_started.send(self._sender, task_result=result)
        try:
            value = as_json(result.task.func(*_context(result), *args, **kwargs or {}))
        except BaseException as error:
            if self._has_failed(result, record, error):
                signals.task_finished.send(self._sender, task_result=result)
            raise
        signals.task_finished.send(self._sender, task_result=_successful(result, value))
        return value

    async def run_async(
        self, task: str, args: Any = (), kwargs: Any = None, run_after: Any = None
    ) -> Any:
        job: Any = current_job()
        result = self._result(record := await job.async_weir.get_job(job.job_id))
        await signals.task_started.asend(self._sender, task_result=result)
        try:
            value = as_json(await result.task.func(*_context(result), *args, **kwargs or {}))
        except BaseException as error:
            if self._has_failed(result, record, error):
                await signals.task_finished.asend(self._sender, task_result=result)
            raise
        await signals.task_finished.asend(self._sender, task_result=_successful(result, value))
        return value

    def _result(self, job: JobRecord) -> Any:
        """A young job whose task is unknown here waits, since a deploy may be under way."""
        try:
            task_at(job.args["task"])
        except ImportError as error:
            if not (run_at := next_look(job)):
                raise
            raise Defer.until(run_at, f"waits for a newer worker: {error}") from None
        return result_of(job, self._backend.alias)

    def _has_failed(self, result: Any, job: JobRecord, error: BaseException) -> bool:
        """Whether this exception is the task's last, which is then put in its result."""
        is_last = job.attempts == job.max_attempts or is_final(
            self._backend.job_for(result.task), error
        )
        if isinstance(error, Defer) or not is_last:
            return False
        text = "".join(traceback.format_exception(error))
        result.errors.append(base.TaskError(exception_class_path=class_path(error), traceback=text))
        update(result, status=base.TaskResultStatus.FAILED, finished_at=timezone.now())
        return True


def _context(result: Any) -> list[Any]:
    return [base.TaskContext(task_result=result)] if result.task.takes_context else []


def _successful(result: Any, value: Any) -> Any:
    status = base.TaskResultStatus.SUCCESSFUL
    update(result, status=status, finished_at=timezone.now(), return_value=value)
    return result
