"""Finding an owner, and all that explains what it may spend."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal
from functools import partial
from typing import Any

from pgweir import Bucket, Executor, times
from pgweir.console import limits, words
from pgweir.console.charts import Chart, last_days, stacked
from pgweir.console.readers import Client, Reader, Row
from pgweir.console.visits import PAGE_SIZE, Visit
from pgweir.errors import InvalidArgument
from pgweir.spreadsheets import STATEMENT_COLUMNS, csv_lines, statement_rows
from pgweir.text import argument_value

_STARTING = f"""
    select owner from weir.credit_owners
    where owner > $1 and owner >= $2 and owner < $2 || chr(1114111)
    order by owner limit {PAGE_SIZE + 1}"""
_OWNERS = "select owner from weir.credit_owners where owner > $1 order by owner"
_TICKETS = """
    select * from weir.tickets
    where expires_at > cast($2 as timestamptz) and owner = $1 and status = 'open'
    order by expires_at"""
_UNPAID = "select * from weir.unpaid_usage where owner = $1 and bucket = $2 order by occurred_at"
_PLAN = "select definition from weir.plans where plan = $1"
_CHARTED_SPENDERS = 5


def search(visit: Visit) -> Row:
    """The owners that start with what was typed, or else those that contain it in any case."""
    typed, after = visit.text("q").strip(), visit.text("after")
    rows = [] if visit.text("anywhere") else visit.rows(_STARTING, after, typed)
    if by_start := bool(rows or not typed):
        found = visit.paged(rows, "owner")
    else:
        found = visit.search(_OWNERS, "strpos(lower(owner), lower($2)) > 0", "owner", after, typed)
    summaries = [visit.weir.credit_summary(row["owner"]) for row in found.rows]
    return {"owners": found, "summaries": summaries, "by_start": by_start}


def amount_in(visit: Visit, bucket: str) -> Any:
    """The amount that was typed. Separators are refused, since "1,500" has two meanings."""
    written, is_money = visit.required("amount").strip(), bool(visit.currency(bucket))
    digits = written.replace(".", "", 1) if is_money else written
    if not (digits.isascii() and digits.isdecimal() and len(digits) < 40):
        example = "12.50" if is_money else "1500"
        raise InvalidArgument(f"write the amount like {example}, with no comma; {written!r} is not")
    if not Decimal(written):
        raise InvalidArgument("the amount must be more than 0")
    if not is_money:
        return int(written)
    exact = "weir.to_minor_units(cast($1 as numeric), $2, $3)"
    return visit.from_ledger(visit.value(exact, written, visit.currency(bucket), bucket), bucket)


def spender_in(visit: Visit) -> list[str]:
    """The path that was typed, as the pages write one or as messages do."""
    typed = visit.text("spender").strip()
    if isinstance(listed := argument_value(typed), list):
        return list(map(str, listed))
    return [key.strip() for key in typed.split(">") if key.strip()]


def standing(reader: Reader, owner: str) -> Row:
    """What the page and `pgweir owner show` both have."""
    summary = reader.weir.credit_summary(owner)
    return {
        "is_known": reader.value("exists (select from weir.credit_owners where owner = $1)", owner),
        "summary": summary,
        "plan": summary.subscription and reader.value(_PLAN, summary.subscription.plan),
        "limits": limits.of_plan(reader, owner),
        "tickets": reader.rows(_TICKETS, owner, reader.now),
    }


def one(visit: Visit) -> Row:
    """An owner's page. Its chart and statement are of one bucket, and its budgets are of all."""
    found = standing(visit, owner := visit.required("owner"))
    buckets = found["summary"].buckets
    name = visit.text("bucket", "default" if "default" in buckets else min(buckets, default=""))
    bucket = visit.bucket(owner, name := name or "default")
    lines = bucket.statement(after=visit.number("after"), limit=PAGE_SIZE + 1, newest_first=True)
    budgets = [(each, budget) for each, figures in buckets.items() for budget in figures.budgets]
    return found | {
        "title": owner,
        "owner": owner,
        "bucket": name,
        "budgets": sorted(budgets, key=lambda pair: -fullness(pair[1])),
        "unpaid": visit.rows(_UNPAID, owner, name),
        "chart": usage_chart(visit, bucket),
        "statement": visit.paged([{"id": line.entry_id, "line": line} for line in lines], "id"),
        "spender": spender_in(visit),
        "trial": _trial(visit, name) if visit.text("amount") else None,
    }


def fullness(budget: Any) -> float:
    """The share of a budget that is used or held. One whose maximum is zero counts as full."""
    return float((budget.used + budget.held) / budget.max) if budget.max else 1.0


def usage_chart(visit: Visit, bucket: Bucket[Executor, Any]) -> Chart:
    """The last 30 days by spender. All but the biggest spenders share one series."""
    days = last_days(visit, 30)
    lines = bucket.usage(
        times.start_of(min(days), visit.zone), by="spender", time_zone=visit.zone.key
    )
    totals: Counter[str] = Counter()
    for line in lines:
        totals[words.spender(line.spender) or "no spender"] += line.amount
    named = [name for name, _ in totals.most_common(_CHARTED_SPENDERS)]
    others = words.counted(len(totals) - len(named), "other spender")
    points = [
        (
            line.period_start.astimezone(visit.zone).date(),
            name if name in named else others,
            line.amount,
        )
        for line in lines
        for name in [words.spender(line.spender) or "no spender"]
    ]
    series = named + [others] * (len(totals) > len(named))
    return stacked(
        days, series, points, partial(words.amount, currency=visit.currency(bucket.bucket))
    )


def _trial(visit: Visit, bucket: str) -> object:
    """The admission that the amount would get, or the error in what was typed."""

    def check(weir: Client) -> object:
        credits: Any = (inside := replace(visit, weir=weir)).bucket(visit.required("owner"), bucket)
        names = [name for name in visit.fields if name.startswith("cost:")]
        costs = {name[5:]: cost for name in names if (cost := visit.number(name))}
        amount, path = amount_in(inside, bucket), spender_in(visit) or None
        return weir.check_admission(credits, amount, spender=path, costs=costs)

    try:
        return visit.transact(check)
    except InvalidArgument as error:
        return error


def statement_csv(visit: Visit) -> Iterator[str]:
    """The lines of a bucket's whole statement, oldest first, with a column for the currency."""
    bucket = visit.bucket(visit.required("owner"), visit.text("bucket", "default"))
    currency = visit.currency(bucket.bucket)
    rows = ([*row, currency] for row in statement_rows(bucket))
    return csv_lines([*STATEMENT_COLUMNS, "currency"], rows)
