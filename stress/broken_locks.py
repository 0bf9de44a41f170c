"""Breaks a lock on purpose, to show that the audit notices. Only for a private server."""

import re
from typing import Any

import click
import psycopg

# For each lock: the function that takes it, and the patterns to replace in its definition.
BREAKAGES = {
    # The lock also hands out ids, and without it the ledger's primary key would stop every race.
    # So the lock stays, but the guard goes by what was available before it was taken.
    "owner": (
        "weir_private.open_account",
        {
            r"\ndeclare\n": r"""\g<0>
                v_early jsonb := jsonb_build_object('available',
                  (weir_private.view_account(owner, bucket, weir_private.now())).available);""",
            r"return (weir_private\.stored_account\(.*\));": (
                r"return jsonb_populate_record(\1, v_early);"
            ),
        },
    ),
    "quota": ("weir_private.lock_quota", {r"\nbegin\n": r"\g<0> return false;"}),
    "rate": ("weir_private.lock_window", {r"for no key update": ""}),
}


def break_lock(db: psycopg.Connection[Any], lock: str) -> None:
    """Replaces the installed function. Raises if it has changed so that a pattern does not fit."""
    function, changes = BREAKAGES[lock]
    ((definition,),) = db.execute("select pg_get_functiondef(%s::regproc)", [function])
    for pattern, replacement in changes.items():
        definition, matches = re.subn(pattern, replacement, definition)
        if matches != 1:
            raise click.ClickException(f"{function} has {matches} matches of {pattern}, not one")
    db.execute(definition)
