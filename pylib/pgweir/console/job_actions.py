"""Retrying, cancelling and pausing."""

from collections.abc import Mapping
from typing import Any

from pgweir.calls.call import call, scalar
from pgweir.calls.group import executor_of
from pgweir.console import words
from pgweir.console.jobs import count_jobs, filter_of, paused_queues, read_job
from pgweir.console.questions import Question, asked_at
from pgweir.console.visits import Visit
from pgweir.errors import InvalidArgument

_MOST_COUNTED = 10_000
_STATUSES = {
    "retry": ("buried", "skipped", "cancelled", "pending"),
    "cancel": ("pending", "running", "buried"),
}
_STOPPING = "A job stays running until its worker has stopped it, and may complete first."


def _apply(visit: Visit, verb: str, which: Mapping[str, Any]) -> int:
    """Acts on the jobs that are still as they were when the question was asked."""
    made = call(f"{verb}_jobs", scalar, **which, unchanged_since=asked_at(visit))
    if not (count := executor_of(visit.weir).run(made)):
        raise InvalidArgument("what you were asked about has changed since")
    return int(count)


def _effect(verb: str, status: str) -> str:
    if status not in _STATUSES[verb]:
        raise InvalidArgument(f"to {verb} a job, it must be {' or '.join(_STATUSES[verb])}")
    if verb == "cancel":
        return _STOPPING if status == "running" else "A cancelled job fails its group, if any."
    if status == "pending":
        return "A job that is run now does not wait for the time that was set."
    return "A job that is retried is due at once, and gets all its attempts again."


def _outcome(verb: str, status: str, jobs: str) -> str:
    if verb == "retry":
        return f"Queued {jobs} to run now."
    return f"Asked for {jobs} to be stopped." if status == "running" else f"Cancelled {jobs}."


def one_job(verb: str, visit: Visit) -> Question:
    """Asks whether to "retry" or "cancel" a job, and raises if its status does not allow that."""
    job = read_job(visit)
    name, status = f"job {job['job_id']} ({job['job']})", job["status"]
    if status not in _STATUSES[verb]:
        raise InvalidArgument(f"{name} is {status} now")
    moment = job["finished_at"] or job["started_at" if status == "running" else "run_at"]
    state = "pending, and due at" if status == "pending" else f"{status}, since"

    def work() -> str:
        _apply(visit, verb, {"status": status, "job_id": job["job_id"]})
        return _outcome(verb, status, name)

    return Question(
        "Run it now" if (verb, status) == ("retry", "pending") else f"{verb.title()} the job",
        f"The {name} is {state} {words.time(moment, visit.zone)}. {_effect(verb, status)}",
        ("job", str(job["job_id"])),
        visit.link("job", job_id=job["job_id"]),
        work,
        is_final=verb == "retry" or status == "running",
    )


def many_jobs(verb: str, visit: Visit) -> Question:
    """Asks whether to "retry" or "cancel" all jobs that pass the filter, which needs a status."""
    which, status = filter_of(visit), visit.required("status")
    effect, count = _effect(verb, status), count_jobs(visit, which, _MOST_COUNTED)
    terms = {name: visit.text(name) for name in ("job", "queue", "group_id", "arg")}
    named = " and ".join(f"{k.removesuffix('_id')} {v}" for k, v in terms.items() if v)
    suffix = f" with {named}" if named else ""
    if not count:
        raise InvalidArgument(f"there are no {status} jobs{suffix} now")
    jobs = words.counted(count, f"{status} job") + (" or more" if count == _MOST_COUNTED else "")

    def work() -> str:
        done = words.counted(_apply(visit, verb, which), f"{status} job")
        return _outcome(verb, status, done + suffix)

    return Question(
        f"{verb.title()} {jobs}",
        f"This is for all {status} jobs{suffix}, except any that arrive or change from now on. "
        + effect,
        ("jobs", status),
        visit.link("jobs", status=status, **terms),
        work,
        is_final=True,
    )


def cancel_group(visit: Visit) -> Question:
    """Asks whether to cancel a group's pending and running jobs. Raises if the group has ended."""
    group = visit.weir.get_job_group(visit.number("group_id") or 0)
    if group.ended_at:
        raise InvalidArgument(f"group {group.group_id} is {group.status} now")

    def work() -> str:
        visit.weir.cancel_job_group(group.group_id)
        return f"Cancelled group {group.group_id}, and asked for its running jobs to be stopped."

    return Question(
        "Cancel the group",
        f"Group {group.group_id} has {group.pending:,} pending and {group.running:,} running jobs. "
        "This cancels them, and the job that was to follow them never runs.",
        ("group", str(group.group_id)),
        visit.link("groups", group_id=group.group_id),
        work,
        is_final=True,
    )


def switch(topic: str, verb: str, visit: Visit) -> Question:
    """Pauses or resumes a queue or a schedule."""
    name, weir = visit.required("name"), visit.weir
    change, effect = {
        "pause queue": (weir.pause_queue, "Workers take no more of its jobs. Running ones finish."),
        "resume queue": (weir.resume_queue, "Workers take its jobs again."),
        "pause schedule": (weir.pause_periodic_job, "It enqueues nothing until it is resumed."),
        "resume schedule": (weir.resume_periodic_job, "It makes up for no tick that it missed."),
    }[f"{verb} {topic}"]
    if topic == "queue" and (name in paused_queues(visit)) == (verb == "pause"):
        raise InvalidArgument(f"queue {name!r} is {'already' if verb == 'pause' else 'not'} paused")

    def work() -> str:
        if not change(name):
            raise InvalidArgument(f"{topic} {name!r} was {verb}d already")
        return f"{verb.title()}d {topic} {name}."

    back = visit.link("queues") if topic == "queue" else visit.link("schedules", name=name)
    return Question(f"{verb.title()} {topic} {name}", effect, (topic, name), back, work)
