"""Enqueues tasks, and finds their results."""

from inspect import iscoroutinefunction
from threading import Lock
from typing import Any

from django.utils import timezone

from pgweir.compat.django_tasks import BaseTaskBackend, exceptions, signals
from pgweir.contrib.django.jobs import project_jobs
from pgweir.contrib.django.tasks.results import as_json, result_of
from pgweir.contrib.django.tasks.runs import Runner
from pgweir.errors import InvalidArgument
from pgweir.jobs.job import Job

_registering = Lock()


class WeirBackend(BaseTaskBackend):  # type: ignore[misc]
    """For the setting TASKS. Its OPTIONS are those of `jobs.job`, for all its tasks.

    Without `max_attempts`, an exception fails a task at once, and only a lost run is repeated.
    """

    supports_defer = supports_async_task = supports_get_result = supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        self._jobs, runner = project_jobs(), Runner(self)
        self._plain = self._register(f"tasks.{alias}", runner.run)
        self._async = self._register(f"tasks.{alias}.async", runner.run_async)

    def _register(self, name: str, function: Any) -> Job[..., Any]:
        """Django makes a backend for each thread, and they share the first one's job."""
        retries = {} if "max_attempts" in self.options else {"retry_on": lambda error: False}
        with _registering:
            known = self._jobs.registered.get(name)
            return known or self._jobs.job(name=name, **retries | self.options)(function)

    def job_for(self, task: Any) -> Job[..., Any]:
        """The job that runs this task."""
        return self._async if iscoroutinefunction(task.func) else self._plain

    def enqueue(self, task: Any, args: Any, kwargs: Any) -> Any:
        """Queues a task, in the open `atomic()` if there is one."""
        self.validate_task(task)
        run_at = task.run_after
        if run_at and timezone.is_naive(run_at):
            run_at = timezone.make_aware(run_at)
        job = self.job_for(task).options(
            queue=task.queue_name, priority=int(task.priority), run_at=run_at
        )
        call = as_json(args), as_json(kwargs), run_at and run_at.isoformat()
        result = result_of(job.enqueue(task.module_path, *call).read(), self.alias, task)
        signals.task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Any:
        """The task's result as it stands, for as long as the queue keeps its job."""
        try:
            job = self._jobs.weir.get_job(int(result_id))
        except (InvalidArgument, ValueError):
            job = None
        if not job or job.job not in (self._plain.name, self._async.name) or not job.args:
            raise exceptions.TaskResultDoesNotExist(result_id)
        return result_of(job, self.alias)
