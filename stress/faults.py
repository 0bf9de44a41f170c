"""What goes wrong in a run, and in which order."""

import threading
from collections.abc import Callable
from random import Random

from pgweir.db.dsn import connect
from stress import world
from stress.books import close_books
from stress.fleet import Fleet
from stress.servers import Pair

_TWO_ROUNDS = [
    [
        "worker killed",
        "owners locked",
        "connections silent",
        "client killed",
        "site killed",
        "backends killed",
        "pooler killed",
        "crash and recovery",
    ],
    [
        "worker killed",
        "client killed",
        "site deployed",
        "books closed",
        "backends killed",
        "pooler killed",
        "crash and failover",
    ],
]

_KILL_BUSIEST_BACKENDS = """
    select pg_terminate_backend(pid) from (
      select pid from pg_stat_activity
      where backend_type = 'client backend' and pid <> pg_backend_pid()
      order by state = 'idle' limit 2) busiest"""
_HAS_REPORTED_A_STREAM = """
    select exists (
      select from weir.tickets
      where owner = %s and spender = array[%s] and status = 'open' and reported > 0)"""
# A ticket that lapsed long ago is left out: the server should have settled it while it lived.
_NOTE_LAST_REPORTS = """
    insert into last_reports
    select h.description, coalesce(t.reported, 0)
    from weir.tickets t join weir.credit_holds h using (owner, hold_id)
    where t.spender = array[%s] and t.status <> 'settled'
      and t.expires_at > now() - interval '20 seconds'
    on conflict do nothing"""


def faults_for(crashes: int) -> list[str]:
    """A round of faults leads up to each crash. Even a run without any closes the books once."""
    rounds = (_TWO_ROUNDS[number % 2] for number in range(crashes))
    return ["books closed", *(fault for faults in rounds for fault in faults)]


class Faults:
    """Has a method for each name in `faults_for`, which also replaces what it destroys."""

    def __init__(
        self,
        servers: Pair,
        fleet: Fleet,
        dice: Random,
        wait_until: Callable[[Callable[[], bool]], None],
    ) -> None:
        self._servers, self._fleet, self._dice, self._wait_until = servers, fleet, dice, wait_until
        self._stalls: list[threading.Timer] = []

    def cause(self, fault: str) -> None:
        """What it replaces may still be starting when it returns."""
        getattr(self, "_" + fault.replace(" ", "_"))()

    # Stalls go on while the next faults strike.

    def _owners_locked(self) -> None:
        self._site_in_mid_stream()
        db = connect(self._servers.dsn())
        db.execute("begin")
        for owner in (world.customer(self._dice), *world.VIEWERS):
            db.execute("select weir.add_credits(%s, 1)", [owner])
        self._stall_until(db.close)

    def _connections_silent(self) -> None:
        self._fleet.relay.silence()
        self._stall_until(self._fleet.relay.resume)

    def _stall_until(self, end: Callable[[], None]) -> None:
        self._stalls.append(threading.Timer(world.STALL_SECONDS, end))
        self._stalls[-1].start()

    def _outwait_stalls(self) -> None:
        self._wait_until(lambda: not any(stall.is_alive() for stall in self._stalls))
        self._stalls.clear()

    # Programs

    def _client_killed(self) -> None:
        client = self._dice.choice(self._fleet.clients)
        client.kill()
        self._servers.run("insert into killed_clients values (%s, now())", client.pid)
        client.start()

    def _worker_killed(self) -> None:
        self._wait_until(self._fleet.is_up)
        self._dice.choice(self._fleet.workers).kill_and_replace()

    def _pooler_killed(self) -> None:
        self._fleet.pooler.kill_and_replace()
        self._wait_until(self._fleet.is_up)

    def _site_killed(self) -> None:
        name = self._site_in_mid_stream()
        self._fleet.sites[name].kill()
        self._servers.run(_NOTE_LAST_REPORTS, name)
        self._fleet.sites[name].start()

    def _site_deployed(self) -> None:
        site = self._fleet.sites[self._site_in_mid_stream()]
        site.shut_down()
        site.start()

    def _site_in_mid_stream(self) -> str:
        name = self._dice.choice(world.SITES)
        self._wait_until(lambda: self._servers.ask(_HAS_REPORTED_A_STREAM, world.RICH_VIEWER, name))
        return name

    # The database

    def _books_closed(self) -> None:
        close_books(self._servers.dsn())

    def _backends_killed(self) -> None:
        # This fault, and those after it, would cut a stall or a program's start short.
        self._outwait_stalls()
        self._wait_until(self._fleet.is_up)
        self._servers.run(_KILL_BUSIEST_BACKENDS)

    def _crash_and_recovery(self) -> None:
        self._servers.crash_and_recover()

    def _crash_and_failover(self) -> None:
        self._servers.fail_over()
        # The pooler goes first, or it would send writes to the new standby.
        self._fleet.pooler.point_to(self._servers.primary)
        self._servers.add_standby()
