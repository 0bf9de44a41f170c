import click

from pgweir.cli.options import dsn_option
from pgweir.schema import distribute


@click.command("distribute")
@dsn_option
def command(dsn: str) -> None:
    """Spread credits and limits over a Citus cluster, with their data. Safe to run again."""
    distribute(dsn)
    click.echo("Credits and limits are distributed.")
