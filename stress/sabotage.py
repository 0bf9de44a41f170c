"""Breaks a part of pgweir on purpose, to show that the audit notices. Only for a private server."""

import re
from typing import Any

import click
import psycopg

# For each part: its function, and the patterns to replace in its definition.
SABOTAGE = {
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
    "billing": ("weir_private.bill_usage", {r"v_due bigint := report\.used": r"\g<0> / 2"}),
    "webhooks": ("weir_private.is_stale_event", {r"\nbegin\n": r"\g<0> return false;"}),
    "overage": ("weir_private.overage_left", {r" - v_allowance\.overage, 0": ", 0"}),
    "books": ("weir_private.closed_until", {r"\nbegin\n": r"\g<0> return '-infinity';"}),
    # Each move gives its escrow a credit. That owner's name sorts before any trader's.
    "escrow": (
        "weir_private.make_transfers",
        {r"\nbegin\n": r"\g<0> perform weir.add_credits(least(legs[1].payer, legs[1].payee), 1);"},
    ),
    "groups": (
        "weir_private.follow_group",
        {r"return \((weir_private\.insert_job\(.*\))\)": r"perform \1; \g<0>"},
    ),
}


def sabotage(db: psycopg.Connection[Any], part: str) -> None:
    """Replaces the installed function. Raises if it has changed so that a pattern does not fit."""
    function, changes = SABOTAGE[part]
    ((definition,),) = db.execute("select pg_get_functiondef(%s::regproc)", [function])
    for pattern, replacement in changes.items():
        definition, matches = re.subn(pattern, replacement, definition)
        if matches != 1:
            raise click.ClickException(f"{function} has {matches} matches of {pattern}, not one")
    db.execute(definition)
