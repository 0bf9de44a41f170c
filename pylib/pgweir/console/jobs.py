"""Jobs, their queues, their groups and their schedules."""

from collections.abc import Mapping
from typing import Any, get_args

from pgweir.console import words
from pgweir.console.readers import Row
from pgweir.console.visits import PAGE_SIZE, Visit
from pgweir.errors import InvalidArgument
from pgweir.jobs.records import JobStatus
from pgweir.text import argument_value

_LAST_ID = 2**63 - 1
_FIND = """weir.find_jobs(
    $1, $2, $3, cast($4 as jsonb), cast($5 as bigint), cast($6 as bigint), cast($7 as bigint),
    cast($8 as integer))"""
_JOBS = f"""
    select job_id, job, queue, status, attempts, max_attempts, run_at, started_at, finished_at,
           waiting_for, reason, cancel_requested, last_error,
           left(cast(args as text), 80) as args, length(cast(args as text)) as args_length
    from weir.jobs where job_id = any (array(select unnest({_FIND}))) order by job_id desc"""
_BEYOND_REACH = """
    select job_id from weir.jobs where job_id < cast($1 as bigint)
    order by job_id desc offset cast($2 as bigint) limit 1"""
_JOB = """
    select job_id, job, queue, status, attempts, max_attempts, priority, created_at, run_at,
           started_at, finished_at, waiting_for, reason, cancel_requested, worker, dedupe_key,
           group_id, belongs_to, errors, jsonb_pretty(args) as args,
           jsonb_pretty(return_value) as result, jsonb_pretty(progress) as progress
    from weir.jobs where job_id = cast($1 as bigint)"""
_GROUPS = f"""
    select * from weir.job_groups
    where group_id < cast($1 as bigint) and group_id >= cast($2 as bigint)
    order by group_id desc limit {PAGE_SIZE + 1}"""
_SCHEDULES = """
    select name, job, cron, time_zone, cast(args as text) as args, is_paused, next_tick_at,
           last_tick_at, last_job_id, seen_at, weir.format_duration(max_delay) as max_delay,
           seen_at < cast($3 as timestamptz) - interval '1 minute' as has_no_worker
    from weir.periodic_jobs where name > $1 order by name"""


def filter_of(visit: Visit) -> dict[str, Any]:
    """The filter in the address, as `Weir.list_jobs` takes it."""
    which: dict[str, Any] = {name: visit.text(name).strip() for name in ("status", "job", "queue")}
    which["group_id"] = visit.number("group_id")
    if written := visit.text("arg").strip():
        name, equals, value = written.partition("=")
        if not equals:
            raise InvalidArgument("write the argument as name=value, such as supplier_id=7")
        which["args"] = {name.strip(): argument_value(value.strip())}
    return {name: value for name, value in which.items() if value}


def _filter_arguments(which: Mapping[str, Any]) -> list[object]:
    args = words.document(which["args"]) if "args" in which else None
    return [which.get("status"), which.get("job"), which.get("queue"), args, which.get("group_id")]


def list_jobs(
    visit: Visit, which: Mapping[str, Any], before: int | None, most: int, after: int | None = None
) -> list[Row]:
    """Newest first, with arguments cut to 80 characters. `before` and `after` are job ids."""
    return visit.rows(_JOBS, *_filter_arguments(which), before, after, most)


def count_jobs(visit: Visit, which: Mapping[str, Any], most: int) -> int:
    """How many jobs pass the filter, counting no further than `most`."""
    return int(visit.value(f"cardinality({_FIND})", *_filter_arguments(which), None, None, most))


def queues_in(gauges: list[Row]) -> dict[str, dict[str, int]]:
    """Each queue's count of jobs in each state, its age, and whether it is paused."""
    queues: dict[str, dict[str, int]] = {}
    for gauge in gauges:
        if "queue" in (labels := gauge["labels"]):
            figures, name = (
                queues.setdefault(labels["queue"], {}),
                labels.get("state", gauge["name"]),
            )
            figures[name] = figures.get(name, 0) + int(gauge["value"])
    return dict(sorted(queues.items()))


def search(visit: Visit) -> Row:
    """A page of jobs. A filter that no index serves looks only as far back as the visit's reach."""
    which, before = filter_of(visit), visit.number("after") or _LAST_ID
    has_index = "group_id" in which or which.get("status") in ("running", "buried")
    is_bounded = visit.reach and which and which != {"status": "pending"} and not has_index
    floor = visit.value(_BEYOND_REACH, before, visit.reach) if is_bounded else None
    rows = list_jobs(visit, which, before, PAGE_SIZE + 1, floor)
    return {
        "jobs": visit.paged(rows, "job_id", cut=floor is not None),
        "statuses": get_args(JobStatus),
        "which": which,
        "paused": paused_queues(visit),
    }


def paused_queues(visit: Visit) -> list[str]:
    """Their names, in order."""
    return [row["queue"] for row in visit.rows("select queue from weir.paused_queues order by 1")]


def queues(visit: Visit) -> Row:
    """The page of queues, whose figures come from `weir.gauges`."""
    return {"queues": queues_in(visit.rows("select * from weir.gauges"))}


def read_job(visit: Visit) -> Row:
    """The job whose id is in the address. Raises InvalidArgument if there is none."""
    if not (found := visit.rows(_JOB, visit.number("job_id"))):
        raise InvalidArgument(
            f"there is no job {visit.required('job_id')}; the sweep removes those that have ended"
        )
    return found[0]


def one(visit: Visit) -> Row:
    """A job's page, with its arguments, progress, result and errors."""
    job = read_job(visit)
    return {"job": job, "title": f"Job {job['job_id']}: {job['job']}"}


def groups(visit: Visit) -> Row:
    """A page of groups, newest first, or only the one whose id is in the address."""
    only = visit.number("group_id")
    bounds = (only + 1, only) if only else (visit.number("after") or _LAST_ID, 0)
    return {"groups": visit.paged(visit.rows(_GROUPS, *bounds), "group_id")}


def schedules(visit: Visit) -> Row:
    """A page of periodic jobs, found by a part of the schedule's name or the whole of the job's."""
    arguments = visit.text("after"), visit.text("name").strip(), visit.now
    test = "(strpos(name, $2) > 0 or job = $2)"
    return {"schedules": visit.search(_SCHEDULES, test, "name", *arguments)}
