"""A clock for tests, which replaces the one function that pgweir reads the time from."""

from datetime import UTC, datetime, timedelta
from typing import Self

from pgweir.calls.values import Duration, aware, duration
from pgweir.db.dsn import connect

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)

# A sequence ignores snapshots, so open transactions see the time move as they would in life.
_STOP = """
create sequence weir_private.test_clock minvalue -9223372036854775808;
create or replace function weir_private.now() returns timestamptz
language plpgsql volatile security definer set search_path = pg_catalog, pg_temp as $$
begin
  return timestamptz 'epoch'
    + (pg_sequence_last_value('weir_private.test_clock') || ' microseconds')::interval;
end
$$;
"""


class Clock:
    """Inside its `with` block, pgweir's time stands still for every connection to the database."""

    def __init__(self, dsn: str) -> None:
        self._dsn = dsn

    def __enter__(self) -> Self:
        self._connection = connect(self._dsn)
        self._real = self._connection.execute(
            "select pg_get_functiondef('weir_private.now'::regproc)"
        ).fetchall()[0][0]
        with self._connection.transaction():
            self._connection.execute(_STOP)
            self.set(datetime.now(UTC).replace(microsecond=0))
        return self

    def __exit__(self, *exception: object) -> None:
        with self._connection:
            self._connection.execute(self._real + "; drop sequence weir_private.test_clock")

    def now(self) -> datetime:
        """The instant at which the time stands."""
        return self._now

    def set(self, instant: datetime) -> datetime:
        """Moves the time to an aware instant, earlier or later, and returns it in UTC."""
        self._now = aware(instant).astimezone(UTC)
        microseconds = (self._now - _EPOCH) // _MICROSECOND
        self._connection.execute("select setval('weir_private.test_clock', %s)", [microseconds])
        return self._now

    def advance(self, by: Duration) -> datetime:
        """Moves the time, and returns the new one."""
        later = self._connection.execute(
            "select weir_private.add_utc(%s, weir.parse_duration(%s))",
            [self._now, duration(by)],
            binary=True,
        )
        return self.set(later.fetchall()[0][0])
