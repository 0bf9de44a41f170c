"""Tells the queue how jobs ended, in batches, and keeps trying until it has."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from psycopg.errors import ProgramLimitExceeded

from pgweir.calls.executor import AsyncExecutor
from pgweir.errors import InvalidArgument
from pgweir.jobs.registry import Jobs
from pgweir.text import printable
from pgweir.worker.outcomes import Claim, Outcome, buries
from pgweir.worker.queue import Queue
from pgweir.worker.runs import Run, failed
from pgweir.worker.waiting import outage_tolerated, wait_for

log = logging.getLogger("pgweir.worker")
_BATCH_SIZE = 1000
_GATHER_SECONDS = 0.005  # between reports, so that a busy worker makes fewer and larger ones
_LOG_LEVELS = {
    "failed": logging.WARNING,
    "skipped": logging.INFO,
    "cancelled": logging.INFO,
}


class Reporter:
    """Holds outcomes and each job's latest progress until the database has answered for them."""

    def __init__(
        self, jobs: Jobs, queue: Queue[AsyncExecutor], on_reported: Callable[[], None]
    ) -> None:
        self._jobs, self._queue, self._on_reported = jobs, queue, on_reported
        self.unreported: list[tuple[Run, Outcome]] = []
        self._progress: dict[Run, str] = {}
        self._has_work = asyncio.Event()
        self._throttled: set[str] = set()
        self._has_throttled = asyncio.Event()

    @property
    def is_behind(self) -> bool:
        return len(self.unreported) > 2 * _BATCH_SIZE

    def add(self, run: Run, outcome: Outcome) -> None:
        self.unreported.append((run, outcome))
        self._has_work.set()
        if outcome["outcome"] != "completed" or log.isEnabledFor(logging.DEBUG):
            _log_outcome(run, outcome)

    def add_progress(self, run: Run, progress: str) -> None:
        self._progress[run] = progress
        self._has_work.set()

    async def report_forever(self) -> None:
        while True:
            await wait_for(self._has_work)
            while (batch := self.unreported[:_BATCH_SIZE]) or self._progress:
                async with outage_tolerated("report on jobs"):
                    await self._report_progress()  # A finished job would accept none.
                    if batch:
                        await self._report(batch)
                        del self.unreported[: len(batch)]
                        self._on_reported()
                await asyncio.sleep(_GATHER_SECONDS)

    async def _report_progress(self) -> None:
        if reports := dict(self._progress):
            await self._store_progress([run.fence | {"progress": p} for run, p in reports.items()])
            self._progress = {r: p for r, p in self._progress.items() if reports.get(r) != p}

    async def _store_progress(self, reports: list[dict[str, Any]]) -> None:
        try:
            await self._queue.report_progress(reports)
        except InvalidArgument as error:
            if len(reports) == 1:
                log.warning("the progress of job %s was refused: %s", reports[0]["job_id"], error)
                return
            for report in reports:
                await self._store_progress([report])

    async def _report(self, batch: list[tuple[Run, Outcome]]) -> None:
        for run, outcome in batch:
            while run.leases:  # a child that died could not release these itself
                lease = run.leases.popitem()[1]
                await self._jobs.async_weir.lease(lease.key, "1 second").release(lease.token)
            if "waits_for" in outcome:
                self._throttled.add(run.claim["job"])
        accepted = await self._finish([run.fence | outcome for run, outcome in batch])
        if len(accepted) < len(batch):
            lost = sorted({run.job_id for run, _ in batch}.difference(accepted))
            log.warning("the claims on these jobs had lapsed, so they were not finished: %s", lost)
        if self._throttled:
            self._has_throttled.set()

    async def _finish(self, outcomes: list[Outcome]) -> list[int]:
        try:
            return await self._queue.finish(outcomes)
        except (InvalidArgument, ProgramLimitExceeded) as error:
            # One bad outcome, such as a deferral to an impossible time, fails the whole batch.
            # So do too many large results. Sent one by one, only a job at fault fails.
            if len(outcomes) > 1:
                return [job_id for outcome in outcomes for job_id in await self._finish([outcome])]
            fence = {name: outcomes[0][name] for name in ("job_id", "claim")}
            return await self._queue.finish([fence | failed(f"InvalidArgument: {error}")])

    async def label_forever(self) -> None:
        """Finds the limit of each job that was enqueued without one, so that it can be parked."""
        while True:
            await wait_for(self._has_throttled)
            while self._throttled:
                name = self._throttled.pop()
                async with outage_tolerated("label jobs"):
                    rows = await self._queue.unlabelled(name)
                    if rows and await self._queue.label(
                        await asyncio.to_thread(self._labels, name, rows)
                    ):
                        self._throttled.add(name)

    def _labels(self, name: str, rows: list[Claim]) -> list[dict[str, Any]]:
        job = self._jobs.registered[name]

        def limit_key(args: str) -> str | None:
            try:
                return job.pipeline.limit_key(job.context(args))
            except Exception:  # the job will meet the same error when it runs, and record it
                return None

        return [
            {"job_id": row["job_id"], "limit_key": limit_key(row["args"]) or "none"} for row in rows
        ]


def _log_outcome(run: Run, outcome: Outcome) -> None:
    if buries(run.claim, outcome):
        return  # See burials.py.
    cause = outcome.get("error") or outcome.get("reason") or ""
    log.log(
        _LOG_LEVELS.get(outcome["outcome"], logging.DEBUG),
        "job %s (%s, attempt %s) %s%s",
        *(run.job_id, run.claim["job"], run.claim["attempt"], outcome["outcome"]),
        ": " + "\n  ".join(map(printable, cause.split("\n"))) if cause else "",
    )
