"""The view `weir.gauges` as a collector for prometheus_client. It needs the `metrics` extra."""

import logging
from collections.abc import Iterator

import psycopg
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from pgweir import Weir
from pgweir.calls.call import scalars, select
from pgweir.calls.group import executor_of
from pgweir.errors import WeirError

_HELP = {
    "jobs": "Jobs that are due, scheduled, throttled, running or buried.",
    "queue_age_seconds": "How long the oldest due job has been due.",
    "queue_paused": "1 for a queue that is paused.",
    "overdue_schedules": "Expiries and scheduled transitions that wait for the sweep.",
    "schedule_age_seconds": "How long the oldest of those has been due.",
    "overdue_periodic_jobs": "Periodic jobs whose tick no worker has made yet.",
    "open_holds": "Holds that are neither settled nor expired.",
    "open_tickets": "Tickets that are neither settled nor lapsed.",
    "unpaid_usage": "What finished work used and could not be charged, in the ledger's units.",
    "reported_usage": "What work has reported and is not yet charged, in the ledger's units.",
    "failing_breakers": "Breakers that have failures counted.",
    "open_breakers": "Breakers that are open and hold up jobs.",
}


class Gauges(Collector):
    """Reads the database at each scrape. Register it with a prometheus_client registry."""

    def __init__(self, weir: Weir) -> None:
        self._weir = weir

    def describe(self) -> list[GaugeMetricFamily]:
        """Nothing, which keeps a registry from querying the database when this is registered."""
        return []

    def read(self) -> list[GaugeMetricFamily]:
        """The gauges as they stand. Raises the error if the database cannot be read."""
        families: dict[str, GaugeMetricFamily] = {}
        for row in executor_of(self._weir).run(select("select * from weir.gauges", scalars)):
            name = f"pgweir_{row['name']}"
            family = families.setdefault(name, GaugeMetricFamily(name, _HELP.get(row["name"], "")))
            family.add_sample(name, row["labels"], row["value"])
        return [*families.values()]

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """The gauges and `pgweir_up`, which is 0 and alone if the database cannot be read."""
        try:
            families = self.read()
        except (WeirError, psycopg.Error) as error:
            logging.getLogger("pgweir").warning("could not read the gauges: %s", error)
            families = []
        yield GaugeMetricFamily("pgweir_up", "1 if the database was read.", int(bool(families)))
        yield from families
