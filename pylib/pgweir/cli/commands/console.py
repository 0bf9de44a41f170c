import socket
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from zoneinfo import ZoneInfo

import click

from pgweir import Weir, times
from pgweir.cli.options import dsn_option
from pgweir.demo.lively import lively_database


@click.command("console")
@dsn_option
@click.option("--port", type=click.IntRange(0, 65535), default=8470, show_default=True)
@click.option("--actor", help="Your name in the log of actions. Default: the database role's.")
@click.option("--read-only", is_flag=True, help="Offer no actions.")
@click.option("--time-zone", type=times.zone, default="UTC", show_default=True)
@click.option("--example", is_flag=True, help="Show made-up customers, on a private server.")
@click.option("--open", "opens", is_flag=True, help="Open it in your browser.")
def command(
    dsn: str,
    port: int,
    actor: str | None,
    read_only: bool,
    time_zone: ZoneInfo,
    example: bool,
    opens: bool,
) -> None:
    """Serve the pages for support and on-call on 127.0.0.1, behind a secret. Port 0 picks one."""
    try:
        import uvicorn

        from pgweir.console.loopback import SecretDoor
        from pgweir.contrib.console import Console, Operator
    except ImportError as error:
        raise click.ClickException("this needs the extra: pip install 'pgweir[console]'") from error

    if example:
        click.echo("Making up three weeks of a company...", err=True)
    with (
        suppress(KeyboardInterrupt),
        _listening(port) as listener,
        lively_database() if example else nullcontext(dsn) as database,
        Weir(database) as weir,
    ):
        weir.list_jobs(limit=1)  # A wrong DSN, role or schema stops the command now.
        with weir.connect() as connection:
            operator = Operator(actor or connection.info.user, may_act=not read_only)
        console = Console(weir, authorize=lambda request: operator, time_zone=time_zone.key)
        door = SecretDoor(console, listener.getsockname()[1])
        click.echo(f"The console is at {door.address}\nCtrl-C stops it.")
        if opens:
            click.launch(door.address)
        settings = uvicorn.Config(door, log_level="warning", lifespan="off", proxy_headers=False)
        uvicorn.Server(settings).run([listener])


@contextmanager
def _listening(port: int) -> Iterator[socket.socket]:
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise click.ClickException(f"cannot listen on port {port}: {error.strerror}") from error
    with listener:
        yield listener
