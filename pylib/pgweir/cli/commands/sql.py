import click

from pgweir.schema import migration_sql


@click.command("sql")
@click.option(
    "--after",
    type=click.IntRange(min=0),
    default=0,
    help="Print only the migrations after this schema version.",
)
def command(after: int) -> None:
    """Print the migrations, for psql -1, Flyway or Alembic."""
    click.echo(migration_sql(after))
