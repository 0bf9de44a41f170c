import click

from pgweir.cli.options import dsn_option
from pgweir.schema import migrate


@click.command("migrate")
@dsn_option
def command(dsn: str) -> None:
    """Install or upgrade pgweir's schema. It is one transaction, and safe to run again."""
    applied = migrate(dsn)
    for name in applied:
        click.echo(f"Applied {name}.")
    if not applied:
        click.echo("The schema is up to date.")
