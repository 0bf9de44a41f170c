"""The first page: what needs attention, and how busy things are."""

from collections import Counter
from collections.abc import Hashable
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial

from pgweir.console import limits, words
from pgweir.console.charts import Chart, last_days, stacked
from pgweir.console.jobs import list_jobs, queues_in
from pgweir.console.readers import Row
from pgweir.console.visits import Visit

_SHOWN = 8
_ENDINGS = "completed", "skipped", "cancelled", "buried"
_UNPAID = """
    select owner, bucket, sum(amount) as amount, min(occurred_at) as since
    from weir.unpaid_usage group by owner, bucket order by since, owner, bucket"""
_ACTIONS = f"select * from weir.operator_actions order by acted_at desc limit {_SHOWN}"


def overview(visit: Visit) -> Row:
    """What the first page shows. Only a visitor who can manage gets the log of actions."""
    gauges = visit.rows("select * from weir.gauges")
    activity = visit.rows("select * from weir.recent_activity()")
    totals: Counter[str] = Counter()
    for gauge in gauges:
        totals[gauge["labels"].get("state", gauge["name"])] += int(gauge["value"])
    return {
        "findings": visit.weir.check_health(),
        "totals": totals,
        "usage": [g for g in gauges if g["name"] in ("reported_usage", "unpaid_usage")],
        "queues": queues_in(gauges),
        "burials": list_jobs(visit, {"status": "buried"}, None, _SHOWN),
        "unpaid": visit.rows(_UNPAID),
        "refusing": limits.refusing(visit),
        "actions": visit.rows(_ACTIONS) if visit.can_manage else [],
        "jobs_chart": _jobs_chart(visit, activity),
        "spending_charts": _spending_charts(visit, activity),
    }


def _jobs_chart(visit: Visit, activity: list[Row]) -> Chart:
    def hour_of(moment: datetime | str) -> datetime:
        return words.instant(moment).astimezone(UTC).replace(minute=0, second=0, microsecond=0)

    hours = (hour_of(visit.now - timedelta(hours=back)) for back in reversed(range(24)))
    labels = {h: f"{h.astimezone(visit.zone):%H:%M %Z}" for h in hours}
    ended = (row for row in activity if row["measure"] == "jobs")
    points = ((hour_of(row["period"]), row["name"], row["total"]) for row in ended)
    return stacked(labels, _ENDINGS, points, words.amount)


def _spending_charts(visit: Visit, activity: list[Row]) -> dict[str, Chart]:
    points: dict[str, list[tuple[Hashable, str, Decimal]]] = {}
    for row in activity:
        if row["measure"] == "spent":
            day = words.instant(row["period"]).astimezone(visit.zone).date()
            spent = visit.from_ledger(row["total"], row["name"])
            points.setdefault(row["name"], []).append((day, "spent", spent))
    days = last_days(visit, 14)
    return {
        bucket: stacked(
            days, ["spent"], found, partial(words.amount, currency=visit.currency(bucket))
        )
        for bucket, found in sorted(points.items())
    }
