"""What each operators' page shows. Every query reads pgweir's public views and functions."""

from typing import get_args

from django import forms
from django.contrib.admin import AdminSite

from pgweir.contrib.django import admin_models
from pgweir.contrib.django.admin.listings import Action, Listing, text
from pgweir.contrib.django.admin.pages import OperatorPage
from pgweir.jobs.records import JobStatus


def _id(required: bool = True) -> forms.Field:
    return forms.IntegerField(required=required, min_value=1, max_value=2**63 - 1)


def _starts(column: str) -> str:
    """A prefix search written as a range, which an index can serve."""
    prefix = f"coalesce(%({column})s::text, '')"
    return f"{column} >= {prefix} and {column} < {prefix} || chr(1114111)"


_BALANCES = Listing(
    "balances",
    f"""select owner, bucket, currency, scale, weir.credit_balance(owner, bucket) as balance,
               weir.credit_available(owner, bucket) as available
        from (select owner collate "C", bucket collate "C" from weir.credit_accounts(
          coalesce(%(after_owner)s::text, %(owner)s::text), %(after_bucket)s::text, %(size)s::int)
        ) page left join weir.money_buckets using (bucket)
        where {_starts("owner")} order by owner, bucket""",
    columns=("owner", "bucket", "balance", "available"),
    key=("owner", "bucket"),
    filters={"owner": text("Owner starts with")},
    amounts=("balance", "available"),
    link=("statement", ("owner", "bucket")),
)
_STATEMENT = Listing(
    "statement",
    """select s.*, m.currency, m.scale
       from (select %(owner)s::text as owner where %(owner)s::text is not null) given
       cross join weir.credit_statement(
         given.owner, %(bucket)s::text, %(after_entry_id)s::bigint, %(size)s::integer, true) s
       left join weir.money_buckets m on m.bucket = s.bucket
       order by s.entry_id desc""",
    columns=("entry_id", "created_at", "kind", "description", "metadata", "amount", "balance"),
    key=("entry_id",),
    filters={"owner": text(), "bucket": text()},
    amounts=("amount", "balance"),
    note="The entries of one owner's bucket, newest first.",
)
_BUDGETS = Listing(
    "budgets",
    f"""with page as materialized (
          select owner, bucket, spender, every::text, max, used, held, period_end,
                 concat(spender, every) as place
          from weir.credit_budgets
          where {_starts("owner")} and owner >= coalesce(%(after_owner)s::text, '')
            and (%(after_owner)s::text is null or (owner, bucket, concat(spender, every))
                 > (%(after_owner)s::text, %(after_bucket)s::text, %(after_place)s::text))
          order by owner, bucket, place limit %(size)s)
        select * from page left join weir.money_buckets using (bucket)
        order by owner, bucket, place""",
    columns=("owner", "bucket", "spender", "every", "period_end", "used", "held", "max"),
    key=("owner", "bucket", "place"),
    filters={"owner": text("Owner starts with")},
    amounts=("used", "held", "max"),
)
_JOBS = Listing(
    "jobs",
    """select job_id, job, queue, status, attempts, run_at, left(args::text, 200) as args,
              right(coalesce(last_error, reason), 2000) as last_error
       from weir.jobs
       where job_id < coalesce(%(after_job_id)s::bigint, 9223372036854775807)
         and (%(job_id)s::bigint is null or job_id = %(job_id)s::bigint)
         and (%(status)s::text is null or status = %(status)s::text)
         and (%(job)s::text is null or job = %(job)s::text)
         and (%(queue)s::text is null or queue = %(queue)s::text)
       order by job_id desc limit %(size)s""",
    columns=("job_id", "job", "queue", "status", "attempts", "run_at", "args", "last_error"),
    key=("job_id",),
    filters={
        "status": forms.ChoiceField(
            required=False, choices=[("", "any"), *((s, s) for s in get_args(JobStatus))]
        ),
        "job": text(),
        "queue": text(),
        "job_id": _id(required=False),
    },
    actions=(
        Action(
            "retry",
            "retry_job",
            {"job_id": _id()},
            lambda weir, row, user: weir.retry_job(row["job_id"]),
            lambda row: row["status"] not in ("running", "completed"),
        ),
        Action(
            "cancel",
            "cancel_job",
            {"job_id": _id()},
            lambda weir, row, user: weir.cancel_job(row["job_id"]),
            lambda row: row["status"] in ("pending", "running", "buried"),
        ),
    ),
)
_FAILED_SCHEDULES = Listing(
    "failed schedules",
    """select * from weir.schedules
       where status = 'failed'
         and schedule_id < coalesce(%(after_schedule_id)s::bigint, 9223372036854775807)
         and (%(lifecycle)s::text is null or lifecycle = %(lifecycle)s::text)
       order by schedule_id desc limit %(size)s""",
    columns=("lifecycle", "subject", "kind", "transition", "run_at", "attempts", "last_error"),
    key=("schedule_id",),
    filters={"lifecycle": text()},
    actions=(
        Action(
            "retry",
            "retry_failedschedule",
            {
                "lifecycle": text(required=True),
                "subject": text(required=True),
                "schedule_id": _id(),
            },
            lambda weir, row, user: (
                weir.lifecycle(row["lifecycle"])
                .subject(row["subject"])
                .retry_schedule(row["schedule_id"], actor=user)
            ),
        ),
    ),
)
_QUOTAS = Listing(
    "quotas",
    """select * from (
         select lifecycle, s.key as state, q ->> 'name' as quota, q ->> 'scope' as scope,
                q ->> 'max' as max, concat(lifecycle, ' ', s.key, ' ', position) as place
         from weir.lifecycles, jsonb_each(definition -> 'states') s,
              jsonb_array_elements(s.value -> 'quotas') with ordinality quotas (q, position)) q
       where place > coalesce(%(after_place)s::text, '') order by place limit %(size)s""",
    columns=("lifecycle", "state", "quota", "scope", "max"),
    key=("place",),
    link=("usage", ("lifecycle", "state")),
    note="Choose a lifecycle to count its usage, which reads its whole table.",
)
_USAGE = Listing(
    "usage",
    """select * from weir.quota_usage
       where lifecycle = %(lifecycle)s::text and state = coalesce(%(state)s::text, state)
         and (%(scope)s::text is null
              or %(scope)s::text in (select value from jsonb_each_text(scope)))
       order by max - used, used desc limit %(size)s""",
    columns=("state", "quota", "scope", "used", "max"),
    filters={"lifecycle": text(), "state": text(), "scope": text("Value in scope")},
    note="The scopes of one lifecycle that have the least room left.",
)


def _limits(name: str, view: str, columns: tuple[str, ...], *actions: Action) -> Listing:
    """A listing of a view whose rows are told apart by `key` and the column after it."""
    return Listing(
        name,
        f"""select *, {columns[1]}::text as place from weir.{view}
            where {_starts("key")} and key >= coalesce(%(after_key)s::text, '')
              and (key, {columns[1]}::text)
                  > (coalesce(%(after_key)s::text, ''), coalesce(%(after_place)s::text, ''))
            order by key, place limit %(size)s""",
        columns=columns,
        key=("key", "place"),
        filters={"key": text("Key starts with")},
        actions=actions,
    )


_KEY = {"key": text(required=True)}
_LIMITS = (
    _limits(
        "rate limits",
        "rate_limits",
        ("key", "per", "hits", "reset_at"),
        Action("reset", "reset_limit", _KEY, lambda weir, row, user: weir.reset_rate_limit(**row)),
    ),
    _limits("leases", "leases", ("key", "token", "acquired_at", "expires_at")),
    _limits(
        "breakers",
        "breakers",
        ("key", "failures", "decays_at"),
        Action("reset", "reset_limit", _KEY, lambda weir, row, user: weir.reset_breaker(**row)),
    ),
)


def register_operator_pages(site: AdminSite) -> None:
    """Adds the operators' pages to an admin site of your own. The default site has them."""
    site.register(admin_models.Balance, OperatorPage, listings=(_BALANCES, _STATEMENT))
    site.register(admin_models.Budget, OperatorPage, listings=(_BUDGETS,))
    site.register(admin_models.Job, OperatorPage, listings=(_JOBS,))
    site.register(admin_models.FailedSchedule, OperatorPage, listings=(_FAILED_SCHEDULES,))
    site.register(admin_models.Quota, OperatorPage, listings=(_QUOTAS, _USAGE))
    site.register(admin_models.Limit, OperatorPage, listings=_LIMITS)
