import threading
from contextlib import suppress

import click

from pgweir import Weir
from pgweir.cli.options import pass_weir


@click.command("metrics")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=9478, show_default=True, help="0 picks one."
)
@click.option("--once", is_flag=True, help="Print the gauges and exit, instead of serving them.")
@pass_weir
def command(weir: Weir, host: str, port: int, once: bool) -> None:
    """Serve gauges of queues, schedules, holds, tickets, usage and breakers to Prometheus."""
    try:
        from prometheus_client import CollectorRegistry, generate_latest, start_http_server

        from pgweir.contrib.metrics import Gauges
    except ImportError as error:
        raise click.ClickException("this needs the extra: pip install 'pgweir[metrics]'") from error

    gauges, registry = Gauges(weir), CollectorRegistry()
    gauges.read()  # A wrong DSN, role or schema stops the command now, with its cause.
    registry.register(gauges)
    if once:
        click.echo(generate_latest(registry), nl=False)
        return
    try:
        server, _ = start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        raise click.ClickException(f"cannot listen on {host!r}, port {port}: {error}") from error
    with server, suppress(KeyboardInterrupt):
        click.echo(f"Serving /metrics on {server.server_address[0]!s}, port {server.server_port}")
        threading.Event().wait()
