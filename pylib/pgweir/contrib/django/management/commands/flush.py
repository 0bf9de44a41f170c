"""Django's `flush`, which TransactionTestCase runs too, extended to pgweir's tables."""

from typing import Any

from django.core.management import CommandError, CommandParser
from django.core.management.commands import flush
from django.db import connections, router, transaction

from pgweir.compat.django import is_testing

# These hold lifecycles, plans and models' keys, which are definitions, as the schema is.
_KEPT = [
    "accessor_branches",
    "bound_columns",
    "lifecycles",
    "plan_limits",
    "plans",
    "receipt_secret",
    "renames",
    "states",
    "table_keys",
    "transitions",
]
_TABLES = """
    select c.oid::regclass::text,
      exists (select from pg_trigger t where t.tgrelid = c.oid and t.tgname = 'append_only')
    from pg_class c
    where c.relnamespace = to_regnamespace('weir_private') and c.relkind = 'r'
      and c.relname <> all (%s)"""


class Command(flush.Command):
    help = f"{flush.Command.help} That includes pgweir's credits, history, limits and jobs."

    def add_arguments(self, parser: CommandParser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            "--with-ledger", action="store_true", help="Erases a credit ledger that has entries."
        )

    def handle(self, **options: Any) -> None:
        connection = connections[options["database"]]
        if connection.vendor != "postgresql" or not router.allow_migrate(
            connection.alias, "pgweir"
        ):
            super().handle(**options)
        elif not (options.get("with_ledger") or is_testing()) and _has_entries(connection):
            raise CommandError(
                "Nothing was flushed: pgweir's credit ledger has entries, and dumpdata does not "
                "save those. Save them with pg_dump, and pass --with-ledger to erase them."
            )
        elif options["interactive"] and not _is_confirmed(connection.settings_dict["NAME"]):
            self.stdout.write("Flush cancelled.")
        else:
            # Ours go first, so that what post_migrate's receivers then add is kept.
            with transaction.atomic(connection.alias):
                _empty_tables(connection, options.get("reset_sequences", True))
                super().handle(**options | {"interactive": False})


def _has_entries(connection: Any) -> bool:
    with connection.cursor() as cursor:
        cursor.execute("select to_regclass('weir_private.credit_entries') is not null")
        if cursor.fetchone()[0]:
            cursor.execute("select from weir_private.credit_entries limit 1")
            return bool(cursor.rowcount)
    return False


def _is_confirmed(database: str) -> bool:
    question = (
        f"This destroys all data in the database {database!r} for good, with pgweir's credit "
        "ledger, history and jobs.\nType 'yes' to go on: "
    )
    return input(question) == "yes"


def _empty_tables(connection: Any, reset_sequences: bool) -> None:
    with connection.cursor() as cursor:
        cursor.execute(_TABLES, [_KEPT])
        if not (tables := dict(cursor.fetchall())):
            return
        guarded = [table for table, is_append_only in tables.items() if is_append_only]
        statements = [
            *(f"alter table {table} disable trigger append_only" for table in guarded),
            f"truncate {', '.join(tables)} {'restart' if reset_sequences else 'continue'} identity",
            *(f"alter table {table} enable trigger append_only" for table in guarded),
        ]
        cursor.execute("; ".join(statements))
