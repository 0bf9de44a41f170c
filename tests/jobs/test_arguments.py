import enum
import subprocess
import sys
from collections import OrderedDict
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from decimal import Decimal
from typing import Any
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, Field, SecretStr

from pgweir import InvalidJob, Jobs, RateLimited
from pgweir.testing import run_due_jobs

pytestmark = pytest.mark.quick


class Colour(enum.Enum):
    RED = 1


@dataclass
class Line:
    price: Decimal
    ids: set[UUID]


@dataclass
class TaxedLine(Line):
    tax: int


class Person(BaseModel):
    name: str = Field(alias="Name")


def echo_job(jobs, annotation, **options):
    arrived = []

    def echo(value):
        arrived.append(value)
        return value

    echo.__annotations__ = {"value": annotation, "return": annotation}
    return jobs.job(**options)(echo), arrived


def test_arguments_and_results_arrive_as_they_were_sent(jobs):
    for number, (annotation, value) in enumerate(
        [
            (UUID, uuid4()),
            (datetime, datetime.now(UTC)),
            (date | None, date(2026, 2, 3)),
            (timedelta, timedelta(days=-400, microseconds=1)),
            (Decimal, Decimal("12345678901234567890.10")),
            (Colour, Colour.RED),
            ("list[Line]", [Line(Decimal("0.10"), {uuid4()})]),
            (Person, Person(Name="Ann")),
            (dict[int, int], {7: 100}),
            (tuple[int, str], (1, "a")),
            (float, 1e23),
            (Any, {"a": [1, 2.5, None]}),
            ("OnlyForTypeCheckers", [1]),
        ]
    ):
        echo, arrived = echo_job(jobs, annotation, name=f"echo{number}")
        handles = [echo.enqueue(value), *echo.enqueue_many([{"value": value}])]
        run_due_jobs(jobs)
        for got in [*arrived, *(handle.result(0) for handle in handles)]:
            assert (got, type(got)) == (value, type(value))


BERLIN = ZoneInfo("Europe/Berlin")


class NamelessZone(tzinfo):
    def utcoffset(self, moment):
        return moment and timedelta(hours=1)


class Patch(BaseModel, frozen=True, extra="allow"):
    id: UUID = Field(default_factory=uuid4)
    name: str | None = None
    at: datetime | None = None
    inner: list["Patch"] = []


@pytest.mark.quick
def test_an_argument_arrives_behaving_as_it_was_sent(jobs):
    repeated = datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=BERLIN)
    patch = Patch(at=repeated, inner=[Patch(name=None)], zebra={"long key": 1, "a": 2})
    for number, (annotation, value) in enumerate(
        [
            (Patch, patch),
            (tuple[datetime, ...], (repeated, repeated.replace(fold=0))),
            (dict[int, datetime], {20: repeated, 3: repeated}),
            (OrderedDict[str, int], OrderedDict(b=1, a=2)),
            (Any, [{"zebra": {"b": 1, "a": 2}, "ant": 0}]),
        ]
    ):
        echo, arrived = echo_job(jobs, annotation, name=f"echo{number}")
        echo.enqueue(value), echo.enqueue_many([{"value": value}])
        with jobs.group(then=echo.prepare(value)):
            pass
        run_due_jobs(jobs)
        assert list(map(repr, arrived)) == [repr(value)] * 3
        if annotation is Patch:
            sent = {"at": repeated, "inner": [{"name": None}], "zebra": patch.zebra}
            assert [each.model_dump(exclude_unset=True) for each in arrived] == [sent] * 3


def test_keywords_keep_their_order_and_a_replaced_job_gets_the_new_one(jobs):
    orders = []
    job = jobs.job(name="j", dedupe_key="k", on_duplicate="replace")(
        lambda **more: orders.append(list(more))
    )
    job.enqueue(b=1, cc=2, a=3), job.enqueue(cc=1, a=2, b=3)
    run_due_jobs(jobs)
    assert orders == [["cc", "a", "b"]]


def test_what_would_arrive_changed_is_refused(jobs, db):
    for number, (annotation, value) in enumerate(
        [
            (Any, {7: 100}),
            (Any, (1, 2)),
            (Any, Decimal(1)),
            (dict, {"at": uuid4()}),
            (int, "7"),
            (float, float("nan")),
            (UUID | str, "a\0"),
            (Line, TaxedLine(Decimal(1), set(), 19)),
            (SecretStr, SecretStr("x")),
            (set[datetime], {datetime(2026, 1, 1, tzinfo=BERLIN)}),
            (datetime, datetime(2026, 1, 1, tzinfo=NamelessZone())),
            (bytes, b"\xff"),
            (Line, object()),
        ]
    ):
        echo, _ = echo_job(jobs, annotation, name=f"echo{number}")
        with pytest.raises(InvalidJob, match="argument value"):
            echo.enqueue(value)
        with pytest.raises(InvalidJob, match="argument value"):
            echo.enqueue_many([{"value": value}])
    assert db.rows("select from weir.jobs") == []


def test_a_job_from_sql_is_converted_or_told_what_is_wrong(jobs, db):
    _, arrived = echo_job(jobs, Line, middleware=[RateLimited(9, 60, "{value.price}")])
    for price in ("12345678901234567.89", '"much"'):
        args = f'{{"value": {{"price": {price}, "ids": []}}}}'
        db.run("select weir.enqueue_job('echo', %s::jsonb)", args)
    _, bad = run_due_jobs(jobs)
    assert arrived == [Line(Decimal("12345678901234567.89"), set())]
    assert bad.status == "pending"
    assert "argument value does not fit its annotation: price: Input should be" in bad.last_error


def test_a_job_with_a_new_argument_waits_for_a_new_worker(jobs, weir_clock):
    echo_job(jobs, int, max_attempts=1)
    jobs.weir.enqueue("echo", {"value": 1, "loudly": True})
    (waiting,) = run_due_jobs(jobs)
    assert (waiting.status, waiting.attempts) == ("pending", 0)
    assert "newer worker" in waiting.reason and "loudly" in waiting.reason

    del jobs.registered["echo"]
    jobs.job(name="echo")(lambda value, loudly: value)
    weir_clock.advance("1 minute")
    assert [job.status for job in run_due_jobs(jobs)] == ["completed"]


def test_an_unknown_argument_does_not_wait_for_ever(jobs, weir_clock):
    echo_job(jobs, int, max_attempts=1)
    jobs.weir.enqueue("echo", {"value": 1, "loudly": True})
    weir_clock.advance("14 minutes")
    assert [job.status for job in run_due_jobs(jobs)] == ["pending"]
    weir_clock.advance("1 minute")
    assert [job.status for job in run_due_jobs(jobs)] == ["buried"]


def test_plain_arguments_do_not_import_pydantic():
    program = """if True:
        import sys, pgweir
        @pgweir.Jobs().job
        def add(a: int, b): ...
        add.conversion.encode({"a": 1, "b": [2]}), add.context('{"a": 1, "b": [2]}')
        sys.exit("pydantic" in sys.modules)"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_field_that_only_newer_code_knows_is_not_dropped(jobs, weir):
    class Old(BaseModel):
        amount: int

    class New(Old):
        dry_run: bool = False

    def old(payments: list[Old]):
        return len(payments)

    def new(payments: list[New]):
        pass

    jobs.job(name="pay")(old)
    with (newer := Jobs()).weir:
        newer.job(name="pay")(new).enqueue([New(amount=1, dry_run=True)])
    weir.enqueue("pay", {"payments": [{"amount": 1, "from_sql": "is coerced"}]})
    waiting, ran = run_due_jobs(jobs)
    assert (waiting.status, waiting.attempts, ran.result) == ("pending", 0, 1)
    assert waiting.reason.endswith("argument payments has the unknown field dry_run")


def test_a_large_float_stays_one_and_a_time_keeps_its_zone_or_is_refused(jobs):
    def kinds(plain, nested: dict, at: time | None = None):
        return [type(plain).__name__, type(nested["n"]).__name__]

    (job := jobs.job(kinds)).enqueue(1e23, {"n": 1e22})
    assert run_due_jobs(jobs)[0].result == ["float", "float"]
    with pytest.raises(InvalidJob, match="would lose its zone"):
        job.enqueue(1, {"n": 1}, time(9, tzinfo=ZoneInfo("Asia/Tokyo")))
