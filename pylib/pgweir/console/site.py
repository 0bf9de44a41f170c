"""Which pages and actions there are, who may use each, and how a request is answered."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.resources import files
from urllib.parse import parse_qsl

from pgweir.console import (
    credit_actions,
    customers,
    job_actions,
    jobs,
    lifecycles,
    limits,
    overview,
    plans,
    questions,
)
from pgweir.console.readers import Row
from pgweir.console.rendering import render
from pgweir.console.visits import Visit
from pgweir.errors import AccessDenied, OutcomeUnknown, Unavailable, WeirError

SECTIONS = {
    "overview": ("Overview", ("view_overview",)),
    "customers": ("Customers", ("view_balance", "view_budget")),
    "plans": ("Plans and books", ("view_plan",)),
    "jobs": ("Jobs", ("view_job",)),
    "lifecycles": ("Lifecycles", ("view_lifecycle", "view_quota", "view_failedschedule")),
    "limits": ("Limits", ("view_limit",)),
}
"""The first page of each, with its title and the permissions of which a visitor needs one."""
PAGES: dict[str, tuple[str, Callable[[Visit], Row]]] = {
    "overview": ("overview", overview.overview),
    "customers": ("customers", customers.search),
    "customer": ("customers", customers.one),
    "plans": ("plans", plans.listing),
    "plan": ("plans", plans.subscribers),
    "books": ("plans", plans.books),
    "jobs": ("jobs", jobs.search),
    "job": ("jobs", jobs.one),
    "queues": ("jobs", jobs.queues),
    "groups": ("jobs", jobs.groups),
    "schedules": ("jobs", jobs.schedules),
    "lifecycles": ("lifecycles", lifecycles.listing),
    "lifecycle": ("lifecycles", lifecycles.one),
    "subject": ("lifecycles", lifecycles.subject),
    "limits": ("limits", limits.search),
}
ACTIONS: dict[str, tuple[str, questions.Ask]] = {
    "add-credit": ("view_balance add_credit", credit_actions.add),
    "refund": ("view_balance refund_credit", credit_actions.refund),
    "retry-job": ("view_job retry_job", partial(job_actions.one_job, "retry")),
    "cancel-job": ("view_job cancel_job", partial(job_actions.one_job, "cancel")),
    "retry-jobs": ("view_job retry_job", partial(job_actions.many_jobs, "retry")),
    "cancel-jobs": ("view_job cancel_job", partial(job_actions.many_jobs, "cancel")),
    "cancel-group": ("view_job cancel_job", job_actions.cancel_group),
    "pause-queue": ("view_job pause_job", partial(job_actions.switch, "queue", "pause")),
    "resume-queue": ("view_job pause_job", partial(job_actions.switch, "queue", "resume")),
    "pause-schedule": ("view_job pause_job", partial(job_actions.switch, "schedule", "pause")),
    "resume-schedule": ("view_job pause_job", partial(job_actions.switch, "schedule", "resume")),
    "retry-schedule": ("view_failedschedule retry_failedschedule", lifecycles.retry_schedule),
    "reset-limit": ("view_limit reset_limit", limits.reset),
}
"""Each with the permissions that it needs."""
STATEMENT, STYLE = "statement.csv", "console.css"
CSV_HEADERS = {
    "Content-Type": "text/csv; charset=utf-8",
    "Content-Disposition": f'attachment; filename="{STATEMENT}"',
}
_NEEDS = {name: needs.split() for name, (needs, _) in ACTIONS.items()}
_NEEDS |= {STATEMENT: ["view_balance"], "subject": ["view_lifecycle"]}
_SECTION_OF = {name: section for name, (section, _) in PAGES.items()} | {
    name: section
    for name, needs in _NEEDS.items()
    for section, (_, permissions) in SECTIONS.items()
    if needs[0] in permissions
}


@dataclass(frozen=True)
class Shown:
    """A page's content, for the server to put in its own frame."""

    title: str
    html: str
    status: int = 200


@dataclass(frozen=True)
class Onward:
    """Where the visitor goes next, and the outcome of an action, if there was one."""

    address: str
    outcome: str = ""


def section_of(page: str) -> str | None:
    """None if there is no such page."""
    return _SECTION_OF.get(page)


def may_open(may: Callable[[str], bool], page: str) -> bool:
    """A visitor needs one of the section's permissions, and all of the page's or action's own."""
    return any(map(may, SECTIONS[_SECTION_OF[page]][1])) and all(map(may, _NEEDS.get(page, ())))


def style() -> str:
    """The text of the console's stylesheet, read from the package at each call."""
    return (files("pgweir.console") / STYLE).read_text()


def answer(visit: Visit, is_post: bool) -> Shown | Onward | Iterator[str]:
    """A page, an outcome, or the lines of a CSV file. The server has checked who may ask."""
    fields = dict(visit.fields)
    visit = replace(visit, fields=dict(parse_qsl(fields.pop("kept", ""))) | fields)
    try:
        if visit.page == STATEMENT:
            return customers.statement_csv(visit)
        if visit.page in PAGES:
            return _shown(visit, visit.page, PAGES[visit.page][1](visit))
        return _press(visit) if is_post else _ask(visit)
    except WeirError as error:
        return _shown(visit, "problem", {"problem": error}, _status_of(error))


def _ask(visit: Visit, problem: WeirError | None = None) -> Shown | Onward:
    question = ACTIONS[visit.page][1](visit)
    last = questions.last_action(visit, question)
    if visit.number("seen") is None and not problem:
        # The address gets the number, so that Back finds this question and not a new one.
        return Onward(visit.here(seen=last["number"] if last else 0))
    context = {"question": question, "last": last, "problem": problem, "title": question.title}
    return _shown(visit, "question", context, 409 if problem else 200)


def _press(visit: Visit) -> Shown | Onward:
    try:
        question, outcome = questions.press(visit, ACTIONS[visit.page][1])
    except (OutcomeUnknown, Unavailable):
        raise
    except WeirError as error:
        return _ask(visit, error)
    return Onward(question.back, outcome)


def _status_of(error: WeirError) -> int:
    if isinstance(error, AccessDenied):
        return 403
    return 400 if isinstance(error, ValueError | LookupError) else 503


def _shown(visit: Visit, template: str, context: Row, status: int = 200) -> Shown:
    section = _SECTION_OF[visit.page]
    context = {"title": SECTIONS[section][0]} | context
    sections = {name: title for name, (title, _) in SECTIONS.items() if may_open(visit.may, name)}
    frame = {"section": section, "sections": sections, "may_open": partial(may_open, visit.may)}
    return Shown(context["title"], render(f"{template}.html", visit, context | frame), status)
