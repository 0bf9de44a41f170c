import signal
from contextlib import suppress

import click

from pgweir.cluster import Cluster
from pgweir.schema import migrate


@click.command("sandbox")
def command() -> None:
    """Keep a private, migrated server up, and print its DSN."""
    with suppress(KeyboardInterrupt), Cluster() as cluster:
        migrate(cluster.dsn())
        click.echo(cluster.dsn())
        click.echo("Ready. Ctrl-C stops the server and deletes its data.", err=True)
        signal.pause()
