"""Closes the books under load, and notes what they said for the audit."""

from datetime import UTC, datetime, timedelta

from pgweir import Weir

_NOTE = """
    insert into closed_books
    select since, %(until)s, digest_of_books(since, %(until)s) from (
      select coalesce(max(until), now() - interval '1 day') from closed_books) last (since)"""


def close_books(dsn: str) -> None:
    """Afterwards it records usage that has just missed the closing."""
    until = datetime.now(UTC)
    with Weir(dsn, lock_timeout=timedelta(minutes=1)) as weir:
        weir.close_books(until)
        weir.run(lambda tx: tx.connection.execute(_NOTE, {"until": until}))
        weir.credits("customer:0").record_usage(1, until - timedelta(microseconds=1))
