"""OpenTelemetry spans and counts for calls and jobs. It needs the `otel` extra.

Only names from the program's code are recorded. Messages and tracebacks are left out, since they
quote owners, keys and arguments.
"""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeVar

from opentelemetry import metrics, trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from pgweir.calls import observers
from pgweir.calls.call import Call, Dialogue
from pgweir.errors import LockTimeout, Refused, WeirError, is_conflict, sqlstate_of

__all__ = ["instrument", "uninstrument"]

T = TypeVar("T")
_W3C = TraceContextTextMapPropagator()
_TRACE_FIELDS = ("traceparent", "tracestate")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_ENQUEUES = frozenset({"enqueue_job", "enqueue_jobs"})
_MAY_ENQUEUE = _ENQUEUES | {"apply_transition", "apply_transitions", "rollback_transition"}
# A guard's denial has the guard's own text as its code, and that may quote a user's data.
_OUR_DENIALS = frozenset(
    {
        "access_denied",
        "actor_required",
        "budget_exceeded",
        "children_not_ready",
        "cooldown_active",
        "deadline_passed",
        "deleted",
        "frozen",
        "handler_failed",
        "hook_needs_grant",
        "insufficient_credits",
        "irreversible",
        "lease_held",
        "max_occurrences_reached",
        "min_dwell_not_reached",
        "no_compensation",
        "not_a_transition",
        "not_from_current_state",
        "not_yet_available",
        "nothing_to_roll_back",
        "quota_exceeded",
        "rate_limited",
        "reason_required",
        "receipt_required",
        "rollback_window_passed",
        "sealed",
        "snapshot_changed",
        "stale_version",
        "system_not_allowed",
        "system_only",
        "terminal_state",
        "unknown_history",
        "unknown_subject",
        "unknown_transition",
        "wrong_parent_state",
    }
)


def instrument(
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
) -> None:
    """Reports every call and job in this process. The providers default to the global ones.

    For a worker, call it in the module that declares the jobs. A second call replaces the first.
    """
    observers.current = _Telemetry(
        trace.get_tracer("pgweir", tracer_provider=tracer_provider),
        metrics.get_meter("pgweir", meter_provider=meter_provider),
    )


def uninstrument() -> None:
    """Stops the reports that `instrument` began."""
    observers.current = None


class _Telemetry:
    def __init__(self, tracer: trace.Tracer, meter: metrics.Meter) -> None:
        self._tracer = tracer
        self._refusals = meter.create_counter("pgweir.refusals", "1", "Calls that a limit refused")
        self._conflicts = meter.create_counter(
            "pgweir.conflicts", "1", "Serialization failures and deadlocks"
        )
        self._waits = meter.create_counter(
            "pgweir.waits", "1", "Jobs that were put off, and calls that timed out on a lock"
        )
        self._call_seconds = meter.create_histogram(
            "pgweir.call.duration", "s", "Calls", explicit_bucket_boundaries_advisory=_SECONDS
        )
        self._job_seconds = meter.create_histogram(
            "pgweir.job.duration", "s", "Runs", explicit_bucket_boundaries_advisory=_SECONDS
        )

    def _span(self, name: str, kind: SpanKind, **options: Any) -> AbstractContextManager[Span]:
        return self._tracer.start_as_current_span(
            name, kind=kind, record_exception=False, set_status_on_exception=False, **options
        )

    def _call_span(self, operation: str) -> AbstractContextManager[Span]:
        # Outside a trace, each poll and renewal of an idle worker would start one of its own.
        if operation not in _ENQUEUES and not trace.get_current_span().get_span_context().is_valid:
            return nullcontext(trace.INVALID_SPAN)
        kind, attributes = SpanKind.CLIENT, {"db.system.name": "postgresql"}
        if operation in _ENQUEUES:
            kind, attributes = SpanKind.PRODUCER, attributes | _messaging("send")
        return self._span(f"pgweir {operation}", kind, attributes=attributes)

    @contextmanager
    def calling(self, call: Call[T] | Dialogue[T]) -> Iterator[Call[T] | Dialogue[T]]:
        operation = _operation_in(call.sql) if isinstance(call, Call) else "transaction"
        labels, start = {"pgweir.operation": operation}, time.perf_counter()
        with self._call_span(operation) as span:
            try:
                if isinstance(call, Call) and operation in _MAY_ENQUEUE:
                    call = _with_trace(call)
                yield call
            except Refused as refusal:  # A limit that says no is working, so it is no error.
                labels["pgweir.code"] = _refusal_code(refusal)
                if _is_news(refusal):
                    self._refusals.add(1, labels)
                raise
            except Exception as error:
                labels["error.type"] = _error_type(error)
                span.set_status(StatusCode.ERROR)
                self.attempt_failed(error)
                raise
            finally:
                span.set_attributes(labels)
                self._call_seconds.record(time.perf_counter() - start, labels)

    def attempt_failed(self, error: Exception) -> None:
        if is_conflict(error) and _is_news(error):
            self._conflicts.add(1, {"db.response.status_code": str(sqlstate_of(error))})
        elif isinstance(error, LockTimeout) and _is_news(error):
            self._waits.add(1, {"pgweir.waits_for": "lock"})

    @contextmanager
    def running(self, claim: Mapping[str, Any]) -> Iterator[Callable[[Mapping[str, Any]], None]]:
        names = {"pgweir.job": claim["job"], "pgweir.queue": claim["queue"]}
        figures = {"pgweir.job_id": claim["job_id"], "pgweir.attempt": claim["attempt"]}
        figures |= _messaging("process", claim["queue"])
        figures["messaging.message.id"] = str(claim["job_id"])
        parent = _W3C.extract({name: claim[name] or "" for name in _TRACE_FIELDS}, Context())
        start = time.perf_counter()

        def ended(outcome: Mapping[str, Any]) -> None:
            labels = names | {"pgweir.outcome": outcome["outcome"]}
            if outcome["outcome"] in ("failed", "buried"):
                labels["error.type"] = outcome["exception"].removeprefix("builtins.")
                span.set_status(StatusCode.ERROR)
            span.set_attributes(labels)
            self._job_seconds.record(time.perf_counter() - start, labels)
            if "waits_for" in outcome or outcome["outcome"] == "deferred":
                kinds = outcome.get("waits_for", {}).keys() & {"rate", "lease", "breaker"}
                self._waits.add(1, names | {"pgweir.waits_for": min(kinds, default="time")})

        name = f"pgweir run {claim['job']}"
        with self._span(name, SpanKind.CONSUMER, context=parent, attributes=figures) as span:
            yield ended


def _messaging(operation: str, queue: str | None = None) -> dict[str, str]:
    named = {"system": "pgweir", "operation.type": operation, "operation.name": operation}
    named |= {"destination.name": queue} if queue else {}
    return {f"messaging.{name}": value for name, value in named.items()}


@lru_cache(maxsize=1024)
def _operation_in(sql: str) -> str:
    """The first of pgweir's functions or views that the statement names."""
    found = re.search(r"\bweir\.(?:try_)?(\w+)", sql)
    return found[1] if found else "query"


def _with_trace(call: Call[T]) -> Call[T]:
    """The call, made to set the trace context first, which the jobs that it enqueues keep."""
    carrier: dict[str, str] = {}
    _W3C.inject(carrier)
    if not carrier:
        return call
    # The planner makes this a one-time filter, which runs before the function does.
    setting = " || ".join(
        f"pg_catalog.set_config('pgweir.{name}', cast(${place} as text), true)"
        for place, name in enumerate(_TRACE_FIELDS, start=len(call.arguments) + 1)
    )
    sql = f"select * from ({call.sql} where (select {setting}) is not null) as traced"
    arguments = *call.arguments, *(carrier.get(name, "") for name in _TRACE_FIELDS)
    return replace(call, sql=sql, arguments=arguments, batch="")


def _refusal_code(refusal: Refused) -> str:
    """The code of the first denial if it is one of pgweir's own, and otherwise the exception's."""
    denials = refusal.details.get("denials")
    code: str = denials[0]["code"] if denials else ""
    return code if code in _OUR_DENIALS else type(refusal).code


def _error_type(error: Exception) -> str:
    return type(error).code if isinstance(error, WeirError) else type(error).__name__


def _is_news(error: BaseException) -> bool:
    """True once for each error, though it passes through nested calls, loops and ORM wrappers."""
    while error.__cause__ is not None and sqlstate_of(error.__cause__):
        error = error.__cause__
    was_seen = "_pgweir_counted" in vars(error)
    vars(error)["_pgweir_counted"] = True
    return not was_seen
