from datetime import UTC
from typing import Any

import click

from pgweir import Weir
from pgweir.cli.options import args_option, json_option, pass_weir
from pgweir.cli.output import print_records, say


@click.group("schedules")
def command() -> None:
    """Set, pause and list the schedules of periodic jobs."""


@command.command("list")
@click.option("--after", metavar="NAME", help="The previous page's last schedule.")
@click.option("--limit", type=click.IntRange(1, 10000), default=50, show_default=True)
@json_option
@pass_weir
def list_(weir: Weir, as_json: bool, **page: Any) -> None:
    """List schedules by name, those that workers declare too."""
    columns = "name job cron time_zone is_paused next_tick_at last_tick_at last_job_id"
    print_records(weir.list_periodic_jobs(**page), columns, as_json)


@command.command("set")
@click.argument("name")
@click.argument("job")
@click.argument("cron")
@args_option("An argument of the job")
@click.option("--time-zone", default="UTC", show_default=True)
@click.option("--max-delay", metavar="DURATION", help="Skip a tick that is later than this.")
@pass_weir
def set_(weir: Weir, name: str, **schedule: Any) -> None:
    """Add or change the schedule NAME, which enqueues JOB at each tick of CRON."""
    tick = weir.set_periodic_job(name, **schedule)
    state = f"next ticks at {tick.astimezone(UTC).isoformat()}" if tick else "is set, and paused"
    say(f"Schedule {name} {state}.")


@command.command()
@click.argument("name")
@pass_weir
def pause(weir: Weir, name: str) -> None:
    """Stop a schedule's ticks."""
    say(f"Schedule {name} {'is' if weir.pause_periodic_job(name) else 'was already'} paused.")


@command.command()
@click.argument("name")
@pass_weir
def resume(weir: Weir, name: str) -> None:
    """Let a schedule tick again, from now on."""
    say(f"Schedule {name} {'ticks again' if weir.resume_periodic_job(name) else 'was not paused'}.")


@command.command()
@click.argument("name")
@pass_weir
def delete(weir: Weir, name: str) -> None:
    """Forget a schedule. A worker that declares it brings it back."""
    if not weir.delete_periodic_job(name):
        raise click.ClickException(f"there is no schedule {name!r}")
    say(f"Schedule {name} is deleted.")
