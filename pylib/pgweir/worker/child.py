"""A process that runs jobs: one at a time, or many `async def` ones at once.

Its arguments are the numbers of two files: its socket to the supervisor, and its lifeline.
"""

import asyncio
import math
import os
import socket
import sys
from collections.abc import Coroutine
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from pgweir.middleware import alarm
from pgweir.worker import messages, outcomes, processes, threads
from pgweir.worker.channel import Assignment, Channel
from pgweir.worker.outcomes import Outcome
from pgweir.worker.runs import CANCELLED
from pgweir.worker.settings import Settings

T = TypeVar("T")


class Child:
    """Imports the jobs afresh and runs those it is sent. If concurrent, only `async def` ones."""

    def __init__(self, settings: Settings, channel: Channel, concurrent: bool) -> None:
        self._jobs, self._channel = settings.load_jobs(), channel
        for pipeline in (job.pipeline for job in self._jobs.registered.values()):
            pipeline.function = processes.keeping_forks_inside(pipeline.function, pipeline.is_async)
            if pipeline.is_async:
                pipeline.function = threads.awaiting_threads(pipeline.function)
        self._concurrent = concurrent
        # The code on disk may have changed since the supervisor imported it.
        self._runnable = {
            name: job.pipeline
            for name, job in self._jobs.registered.items()
            if job.pipeline.is_async or not concurrent
        }
        self._max_memory = settings.max_memory
        self._runner = asyncio.Runner()
        self._loop = self._runner.get_loop()
        self._loop.set_default_executor(threads.JobExecutor(thread_name_prefix="asyncio"))

    def serve(self) -> None:
        """Runs jobs until the supervisor has no more."""
        with self._jobs.weir, self._runner:
            if self._concurrent:
                self._complete(self._serve_concurrently())
            else:
                self._serve_one_at_a_time()
            self._complete(self._jobs.async_weir.close())

    def _serve_one_at_a_time(self) -> None:
        inbox: SimpleQueue[list[Assignment]] = SimpleQueue()
        self._channel.open(list(self._runnable), inbox.put)
        while assignments := inbox.get():
            (assignment,) = assignments
            if not (pipeline := self._runnable.get(assignment.claim["job"])):
                outcome = outcomes.left_to_others()
            elif pipeline.is_async:
                outcome = self._complete(self._run_async(assignment))
            else:
                outcome = self._run(assignment)
            # An interrupted job may have left subprocesses, which would overlap its next run.
            # They end with this child.
            spent = alarm.has_interrupted() or self._is_too_big()
            self._channel.report([(assignment.claim["job_id"], outcome)], spent)

    async def _serve_concurrently(self) -> None:
        inbox: asyncio.Queue[list[Assignment]] = asyncio.Queue()
        ended: list[tuple[int, Outcome]] = []

        def flush() -> None:
            self._channel.report(ended, self._is_too_big())
            ended.clear()

        async def run(assignment: Assignment) -> None:
            is_known = assignment.claim["job"] in self._runnable
            outcome = await self._run_async(assignment) if is_known else outcomes.left_to_others()
            if not ended:
                self._loop.call_soon(flush)  # One message serves all that end in this turn.
            ended.append((assignment.claim["job_id"], outcome))

        self._channel.open(
            list(self._runnable),
            lambda batch: self._loop.call_soon_threadsafe(inbox.put_nowait, batch),
        )
        async with asyncio.TaskGroup() as tasks:
            while assignments := await inbox.get():
                for assignment in assignments:
                    tasks.create_task(run(assignment))

    def _run(self, assignment: Assignment) -> Outcome:
        cancellation, outcome = alarm.Deadline(math.inf), CANCELLED
        with suppress(alarm.Interrupt), alarm.interrupt_at(cancellation):
            assignment.stop = cancellation.expire
            if not assignment.is_cancelled:
                outcome = outcomes.run(self._jobs, assignment.claim, self._channel)
        return _unless_cancelled(assignment, outcome)

    async def _run_async(self, assignment: Assignment) -> Outcome:
        task: Any = asyncio.current_task()
        assignment.stop = lambda: self._loop.call_soon_threadsafe(task.cancel)
        if assignment.is_cancelled:
            return CANCELLED
        try:
            outcome = await outcomes.run_async(self._jobs, assignment.claim, self._channel)
        except asyncio.CancelledError:
            return CANCELLED
        return _unless_cancelled(assignment, outcome)

    def _complete(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs the event loop until the work is done, whatever a job does to stop the loop.

        `sys.exit` in a subtask ends asyncio's loop, and would fail every job in it. Once the loop
        is resumed, the exception reaches only the job that awaits that subtask.
        """
        child, task = os.getpid(), self._loop.create_task(work)
        task.add_done_callback(lambda _: self._loop.stop())
        while not task.done():
            try:
                self._loop.run_forever()
            except (SystemExit, KeyboardInterrupt) as error:
                processes.end_if_fork(child, error)
        return task.result()

    def _is_too_big(self) -> bool:
        return self._max_memory is not None and processes.peak_megabytes() > self._max_memory


def _unless_cancelled(assignment: Assignment, outcome: Outcome) -> Outcome:
    if assignment.is_cancelled and outcome["outcome"] != "completed":
        return CANCELLED
    return outcomes.for_the_queue(assignment.claim, outcome)


def main() -> None:
    """Ties this process's life to the supervisor's, reads its settings, and then runs jobs."""
    descriptor, lifeline = map(int, sys.argv[1:])
    end = socket.socket(fileno=descriptor)
    end.set_inheritable(False)
    processes.die_with_supervisor(lifeline)
    processes.shield_from_signals(end)
    with end.makefile("rb", buffering=0) as reader:
        first = messages.decode(reader.readline())
    assert isinstance(first, messages.Configure)
    settings = Settings(**first.settings)
    Child(settings, Channel(end, settings.lease), first.concurrent).serve()


if __name__ == "__main__":
    main()
