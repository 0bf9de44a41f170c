"""Races for the last unit of a limit, staged so that a broken lock fails each time, not by luck."""

from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from pgweir import QuotaExceeded, Weir
from pgweir.errors import sqlstate_of
from pgweir.types import SyncTransaction

_BLOCKS_SOMEONE = """
    select from pg_locks where not granted and pg_backend_pid() = any (pg_blocking_pids(pid))"""


def duel(weir: Weir, preparation: str, contest: str, key: object) -> int:
    """Runs `contest` in two transactions at once, and returns how many of them it gave true in.

    The first commits only when its rival is waiting for it, or has finished without waiting.
    """

    def run(tx: SyncTransaction, statement: str) -> Any:
        return tx.connection.execute(statement.encode(), [key]).fetchall()[0][0]

    def lead(tx: SyncTransaction) -> Any:
        has_won = run(tx, contest)
        rival = threads.submit(weir.run, lambda other: run(other, contest))
        while wait([rival], 0.005).not_done and not tx.connection.execute(_BLOCKS_SOMEONE).rowcount:
            pass
        return has_won, rival

    weir.run(lambda tx: run(tx, preparation))
    with ThreadPoolExecutor(1) as threads:
        has_won, rival = weir.run(lead)
        # A plain insert has no `try_` form, so a quota refuses it with an error.
        is_refused = sqlstate_of(rival.exception()) == QuotaExceeded.sqlstate
        return int(has_won + (not is_refused and rival.result()))
