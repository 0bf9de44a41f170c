"""The `pgweir` command. Each module in `commands` is one subcommand, named `command`."""

import pkgutil
import signal
from importlib import import_module
from typing import Any

import click
import psycopg

from pgweir.cli import commands
from pgweir.errors import WeirError
from pgweir.text import printable


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = import_module(f"{commands.__name__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except WeirError as error:
            lines = str(error).split("\n")
            raise click.ClickException("\n".join(map(printable, lines))) from error
        except psycopg.Error as error:
            raise click.ClickException(printable(str(error).partition("\n")[0])) from error


@click.group(cls=_Commands)
@click.version_option(package_name="pgweir")
def main() -> None:
    """An application's limits, enforced inside PostgreSQL."""
    # Unwind as for Ctrl-C, so that private servers are removed.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) is signal.SIG_DFL:  # not under nohup
            signal.signal(ending, signal.default_int_handler)
