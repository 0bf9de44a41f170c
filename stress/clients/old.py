"""A client that was written for format 2. It sends that release's SQL, as prepared statements."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from random import Random
from typing import Any

import psycopg
from psycopg.types.json import Jsonb

from pgweir import OutcomeUnknown, Refused
from stress import world
from stress.clients.callers import Mix, run_threads
from stress.journal import Operation

mix = Mix("old")


class Database:
    """One connection, which is opened again after it is lost."""

    def __init__(self) -> None:
        self._connection: psycopg.Connection[Any] | None = None

    def ask(self, query: str, *arguments: object) -> Any:
        """The one value that the query gives."""
        with self._connected() as connection:
            return connection.execute(query.encode(), arguments).fetchall()[0][0]

    def attempt(self, call: str, *arguments: object) -> None:
        """Calls a `try_` function, and raises its refusal."""
        if not self.ask(f"select ok from weir.{call}", *arguments):
            raise Refused(call)

    @contextmanager
    def _connected(self) -> Iterator[psycopg.Connection[Any]]:
        try:
            if self._connection is None or self._connection.closed:
                self._connection = psycopg.connect(os.environ["PGWEIR_DSN"], autocommit=True)
            yield self._connection
        except psycopg.Error as error:
            if self._connection is None or self._connection.closed:
                raise OutcomeUnknown("no connection") from error
            raise


@mix.weight(10)
def add(op: Operation, dice: Random, db: Database) -> None:
    db.attempt("add_credits(%s, %s, %s, idempotency_key => %s)", *world.top_up(dice), *[op.key] * 2)


@mix.weight(16)
def deduct(op: Operation, dice: Random, db: Database) -> None:
    db.attempt("try_deduct_credits(%s, %s, %s)", world.user(dice), world.amount(dice), op.key)


@mix.weight(4)
def hold_and_capture(op: Operation, dice: Random, db: Database) -> None:
    owner = world.hot_owner(dice)
    hold = "select hold_id from weir.hold_credits(%s, 20, '5 seconds', description => %s)"
    hold_id = db.ask(hold, owner, op.key)
    db.attempt("try_capture_hold(%s, %s, %s)", owner, hold_id, world.amount(dice))


@mix.weight(4)
def spend_allowance(op: Operation, dice: Random, db: Database) -> None:
    owner = f"subscriber:{dice.randrange(world.PLANS)}"
    db.attempt("try_deduct_credits(%s, %s, %s)", owner, world.amount(dice), op.key)


@mix.weight(2)
def settle_ticket(op: Operation, dice: Random, db: Database) -> None:
    request = Jsonb({"credits": {"owner": world.hot_owner(dice), "amount": 20}})
    ticket = db.ask("select ticket from weir.admit(%s, ttl => '5 seconds')", request)
    op.used = world.amount(dice)
    db.attempt("settle_admission(%s, %s, description => %s)", ticket, op.used, op.key)


@mix.weight(4)
def transfer(op: Operation, dice: Random, db: Database) -> None:
    op.writes = 2
    arguments = *world.two_users(dice), world.amount(dice), op.key, Jsonb({"moved": True})
    db.attempt("try_transfer_credits(%s, %s, %s, %s, metadata => %s)", *arguments)


@mix.weight(2)
def transition(op: Operation, dice: Random, db: Database) -> None:
    listing = dice.randrange(world.LISTINGS)
    is_active = db.ask("select status = 'active' from listings where id = %s", listing)
    move = "close" if is_active else "publish"
    db.attempt("try_apply_transition('listing', %s, %s, reason => %s)", str(listing), move, op.key)


@mix.weight(12)
def hit(op: Operation, dice: Random, db: Database) -> None:
    op.writes, op.limit_key, op.hits = 0, world.counted_rate(dice), 1
    db.attempt("try_spend_rate_limit(%s, %s, %s)", op.limit_key, *world.COUNTED)


@mix.weight(1)
def enqueue(op: Operation, dice: Random, db: Database) -> None:
    arguments = Jsonb({"key": op.key, "lane": dice.randrange(4)})
    db.ask("select job_id from weir.enqueue_job('exclusive', %s)", arguments)


if __name__ == "__main__":
    run_threads(mix, [Database(), Database()])
