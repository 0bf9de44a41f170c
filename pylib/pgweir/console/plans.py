"""Plans, their subscribers, and a month's books."""

from pgweir import times
from pgweir.console.readers import Row
from pgweir.console.visits import Visit
from pgweir.errors import InvalidArgument

_SUBSCRIPTIONS = "select * from weir.subscriptions where owner > $1 order by owner"


def listing(visit: Visit) -> Row:
    """The page of all plans, with counts of subscribers that may be cut short."""
    counts, is_cut = visit.count_by("plan", "select plan from weir.subscriptions")
    plans = visit.rows("select * from weir.plans order by plan")
    return {"plans": plans, "counts": counts, "is_cut": is_cut}


def subscribers(visit: Visit) -> Row:
    """A plan's page, with the owners who are on it or are to change to it."""
    name, test = visit.required("plan"), "$2 in (plan, next_plan)"
    if not (found := visit.rows("select * from weir.plans where plan = $1", name)):
        raise InvalidArgument(f"there is no plan {name!r}")
    owners = visit.search(_SUBSCRIPTIONS, test, "owner", visit.text("after"), name)
    return {"title": f"Plan {name}", "plan": found[0], "subscribers": owners}


def books(visit: Visit) -> Row:
    """A bucket's movements in a month of the visit's time zone. No lines until a month is given."""
    closed, bucket = visit.weir.books_closed_until(), visit.text("bucket").strip() or "default"
    found: Row = {"closed_until": closed, "bucket": bucket, "lines": None}
    if month := visit.text("month").strip():
        try:
            since, until = (times.in_zone(edge, visit.zone) for edge in times.month(month))
        except ValueError as error:
            raise InvalidArgument(str(error)) from None
        owner = visit.text("owner").strip() or None
        found["lines"] = visit.weir.credit_movements(since, until, bucket, owner)
        found["is_closed"] = bool(closed and until <= closed)
    return found
