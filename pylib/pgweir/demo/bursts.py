"""Many connections at once, with pgweir and with the usual check-then-write code."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psycopg

from pgweir import Refused, Weir, retry
from pgweir.db.dsn import connect
from pgweir.db.options import Isolation

CLIENTS, PLAN, WALLET, PRICE, PROMOTION_PRICE = 40, 5, 100, 10, 30
Connection = psycopg.Connection[Any]
Attempt = Callable[[Connection, int], object]


@dataclass(frozen=True)
class Tally:
    """How many requests a limit allows, and how many each kind of code let through."""

    limit: str
    allowed: int
    usual: int
    pgweir: int


def value(connection: Connection, query: str, *arguments: object) -> Any:
    """The first column of the query's first row."""
    return connection.execute(query.encode(), arguments).fetchall()[0][0]


class Seller:
    """A new user with a plan, a wallet, and a draft for each client, in both marketplaces."""

    def __init__(self, dsn: str, weir: Weir, db: Connection, isolation: Isolation) -> None:
        self._dsn, self._weir, self._db, self._isolation = dsn, weir, db, isolation
        self.id = value(
            db, "insert into plans select count(*), %s from plans returning user_id", PLAN
        )
        self.owner = f"user:{self.id}"
        drafts = """
            with drafts as (
              insert into listings (user_id) select %s from generate_series(1, %s) returning *)
            insert into usual_listings overriding system value select * from drafts returning id"""
        self.drafts = [row[0] for row in db.execute(drafts, [self.id, CLIENTS])]
        db.execute("insert into usual_wallets values (%s, %s)", [self.id, WALLET])
        weir.credits(self.owner).add(WALLET, "top-up")

    def burst(self, attempt: Attempt) -> None:
        """Runs `attempt` on every draft at once, each on a connection of its own.

        The usual code and pgweir get the same start, isolation level and retries.
        """
        start = threading.Barrier(CLIENTS, timeout=60)

        def client(listing: int) -> None:
            with connect(self._dsn, autocommit=False) as connection:
                connection.isolation_level = psycopg.IsolationLevel[
                    self._isolation.upper().replace(" ", "_")
                ]

                def transact() -> None:
                    with connection.transaction(), suppress(Refused):
                        attempt(connection, listing)

                start.wait()
                retry(transact, attempts=CLIENTS * 2)

        with ThreadPoolExecutor(CLIENTS) as threads:
            list(threads.map(client, self.drafts))

    def active(self, table: str, connection: Connection | None = None) -> int:
        query = f"select count(*) from {table} where user_id = %s and status = 'active'"
        return int(value(connection or self._db, query, self.id))

    def applying(self, transition: str) -> Attempt:
        return lambda c, key: (
            self._weir.using(c).lifecycle("listing").subject(key).apply(transition)
        )

    def publish_all(self) -> Tally:
        """Tries to publish every draft, against the plan's quota."""

        def check_then_publish(connection: Connection, listing: int) -> None:
            if self.active("usual_listings", connection) < PLAN:
                connection.execute(
                    "update usual_listings set status = 'active' where id = %s", [listing]
                )

        self.burst(check_then_publish)
        self.burst(self.applying("publish"))
        return Tally("plan quota", PLAN, self.active("usual_listings"), self.active("listings"))

    def spend_all(self) -> Tally:
        """Tries one purchase for each client, against the wallet."""
        balance = "select balance from usual_wallets where user_id = %s"

        def check_then_spend(connection: Connection, _: int) -> None:
            if value(connection, balance, self.id) >= PRICE:
                spend = "update usual_wallets set balance = balance - %s where user_id = %s"
                connection.execute(spend, [PRICE, self.id])

        self.burst(check_then_spend)
        self.burst(lambda c, _: self._weir.using(c).credits(self.owner).deduct(PRICE, "purchase"))
        usual = (WALLET - value(self._db, balance, self.id)) // PRICE
        return Tally("wallet", WALLET // PRICE, usual, self.charges())

    def charges(self) -> int:
        query = "select count(*) from weir.credit_entries where owner = %s and amount < 0"
        return int(value(self._db, query, self.owner))
