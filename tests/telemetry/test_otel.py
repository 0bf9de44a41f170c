import asyncio
import re
import subprocess
import sys
from datetime import timedelta

import psycopg
import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from psycopg.types.json import Jsonb
from sqlalchemy import create_engine

from pgweir import AsyncWeir, LockTimeout, Refused, Weir, WithoutOverlapping
from pgweir.contrib import otel
from pgweir.testing import run_due_jobs
from tests.support import ROOT

pytestmark = pytest.mark.quick


class Seen:
    def __init__(self):
        self.exporter, self.reader = InMemorySpanExporter(), InMemoryMetricReader()
        traces = TracerProvider(shutdown_on_exit=False)
        traces.add_span_processor(SimpleSpanProcessor(self.exporter))
        otel.instrument(traces, MeterProvider([self.reader], shutdown_on_exit=False))
        self.trace = traces.get_tracer("test").start_as_current_span

    def spans(self, name):
        return [span for span in self.exporter.get_finished_spans() if span.name == name]

    def counts(self, name, label):
        (scope,) = self.reader.get_metrics_data().resource_metrics[0].scope_metrics
        points = [p for m in scope.metrics if m.name == name for p in m.data.data_points]
        return {point.attributes[label]: point.value for point in points}

    def text(self):
        spans = [span.to_json() for span in self.exporter.get_finished_spans()]
        return "".join([*spans, self.reader.get_metrics_data().to_json()])


@pytest.fixture
def seen():
    yield Seen()
    otel.uninstrument()


def test_a_run_continues_the_trace_of_its_enqueue(seen, jobs, db):
    @jobs.job(name="mail")
    async def mail(to: str):
        await jobs.async_weir.credits(to).add(1)
        raise ValueError(to)

    mail.enqueue("secret")
    with db.transaction():
        mail.using(db).enqueue_many([{"to": "secret"}])
    assert [job.args for job in run_due_jobs(jobs)] == [{"to": "secret"}] * 2

    runs = seen.spans("pgweir run mail")
    enqueues = seen.spans("pgweir enqueue_job") + seen.spans("pgweir enqueue_jobs")
    assert [run.parent.span_id for run in runs] == [span.context.span_id for span in enqueues]
    assert [span.parent for span in seen.spans("pgweir add_credits")] == [r.context for r in runs]
    assert not any(run.status.is_ok for run in runs)
    assert not seen.spans("pgweir claim_jobs")
    assert "secret" not in seen.text()


def test_a_transition_carries_the_trace_and_counts_its_refusal_once(seen, jobs, db):
    db.run("create table posts (id text primary key, status text)")
    publish = {"from": ["draft"], "to": "live", "enqueues": ["index"]}
    definition = {"name": "post", "table": "posts", "key": "id", "column": "status"}
    definition |= {"initial": "draft", "states": {"draft": {}, "live": {}}}
    db.call("define_lifecycle", Jsonb(definition | {"transitions": {"publish": publish}}))
    db.run("insert into posts (id) values ('secret')")
    post = jobs.weir.lifecycle("post").subject("secret")
    with seen.trace("request") as request:
        post.apply("publish")
        with pytest.raises(Refused) as refused:
            post.apply("publish")
    assert f"{request.context.trace_id:032x}" in db.call("claim_jobs", "w").traceparent
    assert seen.counts("pgweir.refusals", "pgweir.code") == {refused.value.denials[0].code: 1}
    assert "secret" not in seen.text()


def test_refusals_are_counted_by_code_and_are_no_errors(seen, weir_dsn):
    async def refused():
        async with AsyncWeir(weir_dsn) as weir:
            with pytest.raises(Refused):
                await weir.credits("secret").deduct(1)
            with pytest.raises(Refused):
                await weir.rate_limit("secret", 1, "1 minute").spend(2)

    with seen.trace("request"):
        asyncio.run(refused())
    counts = seen.counts("pgweir.refusals", "pgweir.code")
    assert counts == {"insufficient_credits": 1, "rate_limited": 1}
    assert [span.status.is_ok for span in seen.spans("pgweir deduct_credits")] == [True]
    assert "secret" not in seen.text()


def test_only_our_own_denial_codes_become_labels():
    source = "".join(path.read_text() for path in (ROOT / "sql").rglob("*.sql"))
    assert set(re.findall(r"denial\(\s*'(\w+[a-z])'", source)) <= otel._OUR_DENIALS
    assert otel._refusal_code(Refused("no", {"denials": [{"code": "secret"}]})) == Refused.code


def test_a_conflict_is_counted_once(seen, jobs, db):
    rivals = [1]

    def checkout(tx):
        tx.list_jobs()  # takes the snapshot
        if rivals:
            db.call("add_credits", "ann", rivals.pop())
        tx.credits("ann").add(1)

    jobs.weir.run(checkout, isolation="repeatable read")
    assert seen.counts("pgweir.conflicts", "db.response.status_code") == {"40001": 1}


def test_waits_are_counted_by_what_they_are_for(seen, jobs, db, weir_dsn):
    @jobs.job(middleware=[WithoutOverlapping("secret", wait=True)])
    def exclusive():
        pass

    jobs.weir.lease("secret", "1 hour").acquire()
    exclusive.enqueue()
    run_due_jobs(jobs)
    with db.transaction(), Weir(weir_dsn, lock_timeout=timedelta(milliseconds=10)) as weir:
        db.call("add_credits", "secret", 1)
        with pytest.raises(LockTimeout):
            weir.credits("secret").add(1)
    assert seen.counts("pgweir.waits", "pgweir.waits_for") == {"lease": 1, "lock": 1}
    assert "secret" not in seen.text()


def test_a_malformed_trace_context_is_dropped(db):
    db.run("set pgweir.traceparent = 'nonsense'")
    db.call("enqueue_job", "mail")
    assert db.call("claim_jobs", "w").traceparent is None


def test_the_core_imports_neither_extra():
    code = "import sys, pgweir.worker.child, pgweir.cli.commands.metrics; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "opentelemetry" not in loaded and "prometheus" not in loaded


def test_a_real_worker_exports_the_run_before_it_exits(seen, jobs, cli, tmp_path):
    page = (ROOT / "docs" / "telemetry.md").read_text()
    (tmp_path / "traced.py").write_text(re.search(r'title="traced.py"\n(.*?)```', page, re.S)[1])
    jobs.weir.enqueue("welcome", {"user": "secret"})
    printed = cli("worker", "traced:jobs", "--until-empty", cwd=tmp_path).stdout
    (enqueue,) = seen.spans("pgweir enqueue_job")
    assert f'"parent_id": "0x{enqueue.context.span_id:016x}"' in printed
    assert printed.count(f"{enqueue.context.trace_id:032x}") == 2  # the run, and its one call
    assert "secret" not in printed


def test_the_trace_is_carried_through_sqlalchemy(seen, jobs, db, weir_dsn):
    engine = create_engine("postgresql+psycopg://", creator=lambda: psycopg.connect(weir_dsn))
    with engine.begin() as connection:
        jobs.weir.using(connection).enqueue("mail", priority=1)
    engine.dispose()
    (enqueue,) = seen.spans("pgweir enqueue_job")
    assert f"{enqueue.context.span_id:016x}" in db.call("claim_jobs", "w").traceparent


def test_a_run_keeps_the_vendors_state_and_follows_the_conventions_for_messages(seen, jobs):
    job = jobs.job(name="mail", queue="outbox")(lambda: {}["secret"])
    carrier = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "tracestate": "vendor=1"}
    with seen.trace("request", context=otel._W3C.extract(carrier)):
        job.enqueue()
    run_due_jobs(jobs)
    (run,), (send,) = seen.spans("pgweir run mail"), seen.spans("pgweir enqueue_job")
    assert run.context.trace_state.to_header() == "vendor=1"
    assert send.attributes["messaging.operation.type"] == "send"
    told = [run.attributes[name] for name in ("messaging.destination.name", "error.type")]
    assert told == ["outbox", "KeyError"]
