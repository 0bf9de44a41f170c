import click

from pgweir import Weir
from pgweir.cli.options import pass_weir
from pgweir.cli.output import progress, say


@click.command("sweep")
@pass_weir
def command(weir: Weir) -> None:
    """Run everything that is due: expiries, schedules and upkeep."""
    steps = 0
    with progress() as bar:
        task = bar.add_task("Sweeping", total=None)
        while weir.sweep_step():
            steps += 1
            bar.advance(task)
    say(f"Swept {steps} item(s); nothing more is due.")
