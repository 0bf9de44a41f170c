import json
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, get_args

import click

from pgweir import Weir
from pgweir.cli.options import args_option, confirm, json_option, pass_weir, yes_option
from pgweir.cli.output import print_json, print_records, print_table, say
from pgweir.jobs.records import JobRecord, JobStatus
from pgweir.text import headline


def filter_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options of a JobFilter."""
    for option in (
        click.option("--group", "group_id", type=int, help="Only the members of this group."),
        args_option("Only jobs with this argument"),
        click.option("--queue"),
        click.option("--job", help="Only jobs of this name."),
        click.option("--status", type=click.Choice(get_args(JobStatus))),
    ):
        command = option(command)
    return command


def _is_by_filter(job_ids: tuple[int, ...], which: dict[str, Any]) -> bool:
    has_filter = any(value is not None for value in which.values())
    if has_filter == bool(job_ids):
        raise click.UsageError("give either job ids, or a filter such as --job")
    return has_filter


@click.group("jobs")
def command() -> None:
    """Look at the queue, and step in."""


@command.command("list")
@filter_options
@click.option("--before", type=int, metavar="JOB_ID", help="The previous page's last job.")
@click.option("--limit", type=click.IntRange(1, 10000), default=50, show_default=True)
@json_option
@pass_weir
def list_(weir: Weir, as_json: bool, **filters: Any) -> None:
    """List jobs, newest first."""
    jobs = weir.list_jobs(**filters)
    if not as_json:
        jobs = [
            replace(
                job,
                progress=_text(job.progress)[:40],
                last_error=headline(job.last_error),
                waiting_for=job.waiting_for and (job.reason or job.waiting_for)[:80],
            )
            for job in jobs
        ]
    columns = "job_id job queue status attempts run_at waiting_for progress last_error"
    print_records(jobs, columns, as_json)


def _text(document: object) -> str:
    return "" if document is None else json.dumps(document, ensure_ascii=False)


@command.command()
@click.argument("job_id", type=int)
@json_option
@pass_weir
def show(weir: Weir, job_id: int, as_json: bool) -> None:
    """Show one job, with its progress, result and errors."""
    _print_job(weir.get_job(job_id), as_json)


@command.command()
@click.argument("job_id", type=int)
@click.option("--timeout", type=click.FloatRange(0), metavar="SECONDS", help="Default: no limit.")
@json_option
@pass_weir
def wait(weir: Weir, job_id: int, timeout: float | None, as_json: bool) -> None:
    """Show a job once it has ended. Fails unless it completed."""
    try:
        job = weir.wait_for_job(job_id, timeout)
    except TimeoutError as error:
        raise click.ClickException(str(error)) from None
    _print_job(job, as_json)
    if job.status != "completed":
        raise click.ClickException(f"job {job_id} is {job.status}")


def _print_job(job: JobRecord, as_json: bool) -> None:
    if as_json:
        print_json(job)
        return
    fields = asdict(job) | {key: _text(getattr(job, key)) for key in ("args", "progress", "result")}
    print_table(["field", "value"], [item for item in fields.items() if "error" not in item[0]])
    for error in job.errors:
        click.echo()
        for line in [f"Attempt {error['attempt']}, at {error['at']}:", *error["error"].split("\n")]:
            say(line)


@command.command()
@click.argument("job_ids", nargs=-1, type=int)
@filter_options
@yes_option
@pass_weir
def retry(weir: Weir, job_ids: tuple[int, ...], yes: bool, **which: Any) -> None:
    """Run buried, skipped, cancelled or pending jobs now: by id, or all that pass a filter."""
    if _is_by_filter(job_ids, which):
        confirm(f"Run every {which['status'] or 'buried'} job that matches, now?", yes)
        say(f"{weir.retry_jobs(**which)} job(s) are due now.")
    for job_id in job_ids:
        weir.retry_job(job_id)
        say(f"Job {job_id} is due now.")


@command.command()
@click.argument("job_ids", nargs=-1, type=int)
@filter_options
@yes_option
@pass_weir
def cancel(weir: Weir, job_ids: tuple[int, ...], yes: bool, **which: Any) -> None:
    """End pending or buried jobs, and stop running ones: by id, or all that pass a filter."""
    if _is_by_filter(job_ids, which):
        confirm("Cancel every job that matches?", yes)
        say(f"{weir.cancel_jobs(**which)} job(s) are cancelled, or will be stopped.")
    for job_id in job_ids:
        weir.cancel_job(job_id)
        running = weir.get_job(job_id).status == "running"
        say(f"Job {job_id} {'will be stopped by its worker' if running else 'is cancelled'}.")


@command.command()
@click.argument("job_ids", nargs=-1, type=int, required=True)
@pass_weir
def delete(weir: Weir, job_ids: tuple[int, ...]) -> None:
    """Delete jobs that are not running."""
    for job_id in job_ids:
        weir.delete_job(job_id)
        say(f"Job {job_id} is deleted.")


@command.command()
@click.argument("queue", default="default")
@pass_weir
def pause(weir: Weir, queue: str) -> None:
    """Stop workers from claiming QUEUE's jobs."""
    say(f"Queue {queue} {'is' if weir.pause_queue(queue) else 'was already'} paused.")


@command.command()
@click.argument("queue", default="default")
@pass_weir
def resume(weir: Weir, queue: str) -> None:
    """Let workers claim QUEUE's jobs again."""
    say(f"Queue {queue} {'is running again' if weir.resume_queue(queue) else 'was not paused'}.")
