import click

from pgweir import Weir
from pgweir.cli.options import pass_weir
from pgweir.cli.output import progress, say


@click.command("prune")
@click.option("--older-than", required=True, metavar="DURATION", help='Such as "365 days".')
@click.option("--batch-size", default=10_000, show_default=True, help="Rows per transaction.")
@pass_weir
def command(weir: Weir, older_than: str, batch_size: int) -> None:
    """Delete old lifecycle history."""
    pruned = 0
    with progress() as bar:
        task = bar.add_task("Pruning", total=None)
        while rows := weir.prune_history(older_than, batch_size):
            pruned += rows
            bar.advance(task, rows)
    say(f"Pruned {pruned} history row(s).")
