from dataclasses import asdict

import click

from pgweir import Weir
from pgweir.cli.options import json_option, pass_weir
from pgweir.cli.output import print_json, print_table, say


@click.group("groups")
def command() -> None:
    """Follow or cancel a group of jobs."""


@command.command()
@click.argument("group_id", type=int)
@json_option
@pass_weir
def show(weir: Weir, group_id: int, as_json: bool) -> None:
    """Show a group's status, and count its members by theirs."""
    group = weir.get_job_group(group_id)
    if as_json:
        print_json(group)
    else:
        print_table(["field", "value"], list(asdict(group).items()))


@command.command()
@click.argument("group_id", type=int)
@pass_weir
def cancel(weir: Weir, group_id: int) -> None:
    """End a group for good, and cancel its members."""
    weir.cancel_job_group(group_id)
    say(f"Group {group_id} is cancelled.")
