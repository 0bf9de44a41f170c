import json
from dataclasses import asdict, replace
from typing import Any, get_args

import click

from pgweir import Weir
from pgweir.cli.options import json_option, pass_weir
from pgweir.cli.output import print_json, print_records, print_table, say
from pgweir.jobs.calls import JobStatus

job_ids = click.argument("job_ids", nargs=-1, type=int, required=True)


@click.group("jobs")
def command() -> None:
    """Look at the queue, and step in."""


@command.command("list")
@click.option("--status", type=click.Choice(get_args(JobStatus)))
@click.option("--job", help="Only jobs of this name.")
@click.option("--queue")
@click.option("--before", type=int, metavar="JOB_ID", help="The previous page's last job.")
@click.option("--limit", type=click.IntRange(1, 10000), default=50, show_default=True)
@json_option
@pass_weir
def list_(weir: Weir, as_json: bool, **filters: Any) -> None:
    """List jobs, newest first."""
    jobs = weir.list_jobs(**filters)
    if not as_json:
        jobs = [
            replace(job, last_error=(job.last_error or "").split("\n")[-1][:80]) for job in jobs
        ]
    print_records(jobs, "job_id job queue status attempts run_at last_error", as_json)


@command.command()
@click.argument("job_id", type=int)
@json_option
@pass_weir
def show(weir: Weir, job_id: int, as_json: bool) -> None:
    """Show one job, with its errors."""
    job = weir.get_job(job_id)
    if as_json:
        print_json(job)
        return
    fields = asdict(job) | {"args": json.dumps(job.args, ensure_ascii=False)}
    print_table(["field", "value"], [item for item in fields.items() if "error" not in item[0]])
    for error in job.errors:
        click.echo()
        for line in [f"Attempt {error['attempt']}, at {error['at']}:", *error["error"].split("\n")]:
            say(line)


@command.command()
@job_ids
@pass_weir
def retry(weir: Weir, job_ids: tuple[int, ...]) -> None:
    """Run buried, skipped or pending jobs now."""
    for job_id in job_ids:
        weir.retry_job(job_id)
        say(f"Job {job_id} is due now.")


@command.command()
@job_ids
@pass_weir
def cancel(weir: Weir, job_ids: tuple[int, ...]) -> None:
    """End pending or buried jobs as skipped."""
    for job_id in job_ids:
        weir.cancel_job(job_id)
        say(f"Job {job_id} is cancelled.")


@command.command()
@job_ids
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
