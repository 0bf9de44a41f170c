import click

from pgweir.schema import install_sql


@click.command("sql")
@click.option(
    "--after",
    type=click.IntRange(min=0),
    default=0,
    help="Leave out the migrations up to this schema version.",
)
def command(after: int) -> None:
    """Print the migrations as one statement, for psql or Flyway. It is safe to run again."""
    click.echo(install_sql(after))
