"""Lifecycles, their subjects, their quotas and their failed schedules."""

from pgweir.console.diagrams import diagram
from pgweir.console.questions import Question
from pgweir.console.readers import Row
from pgweir.console.visits import PAGE_SIZE, Listing, Visit
from pgweir.errors import InvalidArgument

_LIFECYCLES = """
    select *, has_any_column_privilege(to_regclass(table_name), 'select') as may_see
    from weir.lifecycles where lifecycle = coalesce($1, lifecycle) order by lifecycle"""
_EDGES = "select * from weir.lifecycle_edges where lifecycle = $1 order by transition"
_FAILED = f"""
    select * from weir.schedules
    where status = 'failed' and schedule_id > cast($1 as bigint)
      and lifecycle = coalesce($2, lifecycle)
    order by schedule_id limit {PAGE_SIZE + 1}"""
_QUOTAS = f"""
    select * from (
      select *, count(*) over () as total,
             row_number() over (order by max - used, used desc, state, quota, scope) as place
      from weir.quota_usage
      where lifecycle = $1 and ($2 = '' or $2 in (select value from jsonb_each_text(scope)))
    ) ranked where place > cast($3 as bigint) order by place limit {PAGE_SIZE + 1}"""
_HISTORY = f"select * from weir.subject_history($1, $2, cast($3 as bigint), {PAGE_SIZE + 1})"
_SCHEDULES = "select * from weir.schedules where lifecycle = $1 and subject = $2 order by run_at"


def _failed(visit: Visit, lifecycle: str | None) -> Listing:
    rows = visit.rows(_FAILED, visit.number("after") or 0, lifecycle)
    return visit.paged(rows, "schedule_id")


def listing(visit: Visit) -> Row:
    """The page of all lifecycles, with their failed schedules."""
    return {"lifecycles": visit.rows(_LIFECYCLES, None), "failed": _failed(visit, None)}


def one(visit: Visit) -> Row:
    """A lifecycle's page. Quota usage is left out if there are too many subjects to count."""
    name = visit.required("lifecycle")
    if not (found := visit.rows(_LIFECYCLES, name)):
        raise InvalidArgument(f"there is no lifecycle {name!r}")
    definition, edges = found[0]["definition"], visit.rows(_EDGES, name)
    subjects = "select state from weir.subjects where lifecycle = $1"
    counts, is_cut = visit.count_by("state", subjects, name)
    scope, after = visit.text("scope").strip(), visit.number("after_scope") or 0
    usage = [] if is_cut or not visit.may("view_quota") else visit.rows(_QUOTAS, name, scope, after)
    return {
        "title": f"Lifecycle {name}",
        "lifecycle": found[0],
        "diagram": diagram(definition["initial"], list(definition["states"]), edges),
        "counts": counts,
        "is_cut": is_cut,
        "has_quotas": any(state.get("quotas") for state in definition["states"].values()),
        "quotas": visit.paged(usage, "place", "after_scope"),
        "failed": _failed(visit, name),
    }


def subject(visit: Visit) -> Row:
    """The page of one subject: its status, its schedules and a page of its history."""
    key = visit.required("lifecycle"), visit.required("subject").strip()
    return {
        "title": " ".join(key),
        "status": visit.rows("select * from weir.subject_status($1, $2)", *key)[0],
        "history": visit.paged(visit.rows(_HISTORY, *key, visit.number("after")), "history_id"),
        "schedules": visit.rows(_SCHEDULES, *key),
    }


def retry_schedule(visit: Visit) -> Question:
    """Asks whether the sweep should try a failed schedule again. The press does not run it."""
    name, key, wanted = visit.required("lifecycle"), visit.required("subject"), "schedule_id"
    failed = [row for row in visit.rows(_SCHEDULES, name, key) if row["status"] == "failed"]
    if not (row := next((row for row in failed if row[wanted] == visit.number(wanted)), None)):
        raise InvalidArgument("that schedule is no longer among the failed ones")
    what = f"{row['transition'] or row['kind']} of {name} {key}"

    def work() -> str:
        if (
            not visit.weir.lifecycle(name)
            .subject(key)
            .retry_schedule(row[wanted], actor=visit.actor)
        ):
            raise InvalidArgument("that schedule is no longer among the failed ones")
        return f"Asked the sweep to try the {what} again."

    return Question(
        "Retry the schedule",
        f"The sweep will try the {what} again, as soon as it runs.",
        ("failed schedule", str(row[wanted])),
        visit.link("lifecycles"),
        work,
        is_final=True,
    )
