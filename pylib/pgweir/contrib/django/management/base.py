"""Offers a subcommand of `pgweir` through manage.py, with the same options."""

from argparse import ArgumentParser
from contextlib import redirect_stdout
from inspect import unwrap
from typing import Any, ClassVar

import click
from django.core.management import BaseCommand, CommandError
from django.db import DEFAULT_DB_ALIAS

from pgweir.client import Weir
from pgweir.contrib.django.connection import DjangoWeir
from pgweir.errors import WeirError
from pgweir.text import printable


class ClickCommand(BaseCommand):
    """Django's parser collects the options, and the subcommand's own parser checks them."""

    command: ClassVar[click.Command]

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.description = self.help
        for option in self.command.params:
            if not isinstance(option, click.Option) or option.hidden or option.name == "dsn":
                continue
            for name in (*option.opts, *option.secondary_opts):
                collect: dict[str, Any] = (
                    {"action": "append_const", "const": name}
                    if option.is_flag
                    else {"action": "append", "type": f"{name}={{}}".format, "metavar": "VALUE"}
                )
                parser.add_argument(name, dest="given", help=option.help, **collect)

    def handle(self, *args: str, **options: Any) -> None:
        try:
            self.run(options.get("given") or [], options)
        except click.ClickException as error:
            raise CommandError(error.format_message()) from error
        except WeirError as error:
            raise CommandError(printable(str(error))) from error

    def run(self, given: list[str], options: dict[str, Any]) -> None:
        """Runs the subcommand with the options that were `given` for it."""
        raise NotImplementedError


class DatabaseCommand(ClickCommand):
    """For a subcommand that takes a client, which here comes from DATABASES."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument("--database", default=DEFAULT_DB_ALIAS, help="An alias in DATABASES.")

    def run(self, given: list[str], options: dict[str, Any]) -> None:
        arguments = self.command.make_context(self.command.name, given).params
        del arguments["dsn"]
        output: Any = self.stdout
        output.ending = ""  # Django would end each write with a newline.
        with DjangoWeir(options["database"]) as weir, redirect_stdout(output):
            try:
                self.call(weir, options["database"], **arguments)
            except SystemExit as ending:  # It would end a program that used call_command.
                if ending.code:
                    raise CommandError(f"{self.command.name} found a problem") from None

    def call(self, weir: Weir, alias: str, **arguments: Any) -> None:
        """Does the subcommand's work."""
        assert self.command.callback
        unwrap(self.command.callback)(weir, **arguments)
