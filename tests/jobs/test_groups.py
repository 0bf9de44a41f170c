"""A group's `then` and `on_failure` are each enqueued once, whatever happens to its members."""

import asyncio
import random

import pytest
from psycopg.types.json import Jsonb

from pgweir import InvalidArgument, PermanentFailure, current_job
from pgweir.testing import run_due_jobs
from tests.jobs.support import claim, enqueue, finish
from tests.support import collide, race, raises, wait_until

LEVELS = pytest.mark.parametrize("isolation", ["read committed", "repeatable read", "serializable"])


def open_group(db, members, closed=True):
    group = db.call("open_job_group", Jsonb({"job": "then"}), Jsonb({"job": "on_failure"}))
    enqueue(db, "member", [{}] * members, group_id=group, max_attempts=1)
    if closed:
        db.call("close_job_group", group)
    return group


def members(db, count=10):
    return claim(db, count, jobs=["member"])


def followers(db):
    return db.column("select job from weir.jobs where job <> 'member' order by job_id")


def status(db):
    return db.value("select status from weir.job_groups")


def test_members_add_members_and_the_last_brings_the_summary(jobs, db):
    @jobs.job
    def crawl(depth: int):
        if depth:
            crawl.options(group=current_job().group_id).enqueue_many([{"depth": depth - 1}] * 2)

    @jobs.job(queue="reports")
    def summarize(title: str) -> tuple[str, int]:
        return title, jobs.weir.get_job_group(current_job().group_id).completed

    with db.transaction(), jobs.group(then=summarize.prepare("site"), using=db) as group:
        crawl.options(group=group).using(db).enqueue(2)
        assert (group.read().status, group.read().pending) == ("open", 1)
    *_, last = ran = run_due_jobs(jobs)
    assert (len(ran), last.result, last.queue) == (8, ["site", 7], "reports")
    assert (group.read().status, group.read().then_job_id) == ("completed", last.job_id)
    with pytest.raises(InvalidArgument, match="has ended"):
        crawl.options(group=group).enqueue(0)


def test_a_retried_member_still_completes_its_group(jobs):
    broken = [True]

    @jobs.job
    def work():
        if broken:
            raise PermanentFailure

    done, alert = (jobs.job(name=name)(lambda: None) for name in ("done", "alert"))
    with jobs.group(then=done, on_failure=alert) as group:
        work.options(group=group).enqueue_many([{}, {}])
    assert sorted(job.job for job in run_due_jobs(jobs)) == ["alert", "work", "work"]
    assert (group.read().status, group.read().buried) == ("failed", 2)
    broken.clear()
    assert jobs.weir.retry_jobs(group_id=group.group_id) == 2
    assert [job.job for job in run_due_jobs(jobs)] == ["work", "work", "done"]


@pytest.mark.quick
def test_a_block_that_raises_cancels_its_group(jobs):
    work, alert = (jobs.job(name=name)(lambda: None) for name in ("work", "alert"))

    async def fill():
        async with jobs.async_weir, jobs.group(then=work, on_failure=alert) as group:
            await work.options(group=group).enqueue_async()
            raise KeyError

    with pytest.raises(KeyError):
        asyncio.run(fill())
    with pytest.raises(KeyError), jobs.group(then=work, on_failure=alert) as group:
        work.options(group=group).enqueue()
        raise KeyError
    assert [job.job for job in run_due_jobs(jobs)] == ["alert", "alert"]


def test_an_open_group_waits_and_an_empty_one_ends_at_once(db):
    group = open_group(db, 1, closed=False)
    finish(db, members(db), "skipped")
    assert followers(db) == []
    db.call("close_job_group", group), db.call("close_job_group", group), open_group(db, 0)
    assert followers(db) == ["then", "then"]
    with raises("22023", "group_ended"):
        db.call("cancel_job_group", group)


@pytest.mark.parametrize("ending", ["cancel_job", "delete_job", "lapse", "cancel_job_group"])
def test_a_member_that_is_lost_fails_its_group_for_good(db, weir_clock, ending):
    group = open_group(db, 2)
    if ending == "lapse":
        members(db, 1), weir_clock.advance("1 minute")
    else:
        db.call(ending, group if "group" in ending else group + 1)
    finish(db, members(db), "completed")
    assert followers(db) == ["on_failure"]
    weir_clock.advance("2 days")
    db.call("sweep_step"), db.call("sweep_step")
    assert followers(db) == ["on_failure"]
    left = db.rows("select status, total, completed from weir.job_groups")
    assert left == ([] if "group" in ending else [("failed", 2, 1)])


def test_a_cancelled_group_stops_its_running_members_and_never_completes(db):
    group = open_group(db, 1)
    running = members(db)
    db.call("cancel_job_group", group), db.call("cancel_job_group", group)
    assert db.column("select weir.jobs_to_stop('w')") == [group + 1]
    finish(db, running, "completed")
    assert (status(db), followers(db)) == ("cancelled", ["on_failure"])


def test_a_dedupe_key_folds_only_within_the_group(db):
    group = open_group(db, 0, closed=False)
    for group_id in (None, group, group):
        db.call("enqueue_job", "member", dedupe_key="k", group_id=group_id)
    assert db.column("select group_id from weir.jobs order by job_id") == [None, group]


def test_a_group_is_its_roles_and_its_followers_are_checked_at_once(db, login):
    ann, bob = login("use"), login("use")
    group = open_group(ann, 1, closed=False)
    for change in ("close_job_group", "cancel_job_group"):
        with raises("42501"):
            bob.call(change, group)
    with raises("42501"):
        bob.call("enqueue_job", "member", group_id=group)
    for bad in ({"job": ""}, {"job": "j", "dedupe_key": "k"}, {"job": "j", "group_id": group}):
        with raises("22023"):
            ann.call("open_job_group", Jsonb(bad))


@LEVELS
@pytest.mark.parametrize("rival", ["completed", "buried", "close"])
def test_of_two_that_end_a_group_together_one_enqueues(db, weir_dsn, isolation, rival):
    group = open_group(db, 1 if rival == "close" else 2, closed=rival != "close")
    first, *second = members(db)
    collide(
        weir_dsn,
        lambda db: finish(db, [first], "buried" if rival == "buried" else "completed"),
        lambda db: finish(db, second, rival) if second else db.call("close_job_group", group),
        isolation,
    )
    assert followers(db) == ["on_failure" if rival == "buried" else "then"]


@LEVELS
@pytest.mark.parametrize("late", ["add", "cancel"])
def test_what_waited_for_a_group_to_end_is_refused(db, weir_dsn, isolation, late):
    group, last = open_group(db, 1), members(db)
    rivals = {
        "add": lambda db: enqueue(db, "member", [{}], group_id=group),
        "cancel": lambda db: db.call("cancel_job_group", group),
    }
    with raises("22023", "group_ended"):
        collide(weir_dsn, lambda db: finish(db, last, "completed"), rivals[late], isolation)
    assert (followers(db), status(db), members(db)) == (["then"], "completed", [])


@LEVELS
def test_a_cancellation_takes_the_member_that_it_waited_for(db, weir_dsn, isolation):
    group = open_group(db, 1)
    collide(
        weir_dsn,
        lambda db: enqueue(db, "member", [{}], group_id=group),
        lambda db: db.call("cancel_job_group", group),
        isolation,
    )
    assert (followers(db), status(db), members(db)) == (["on_failure"], "cancelled", [])


@pytest.mark.parametrize("commits", [True, False])
def test_a_member_being_added_delays_no_worker_and_is_not_missed(db, connect, commits):
    group, adder = open_group(db, 1), connect()
    db.run("set lock_timeout = '2 s'")
    with adder.transaction(force_rollback=not commits):
        enqueue(adder, "member", [{}], group_id=group)
        finish(db, members(db), "completed"), db.call("sweep_step")
        assert followers(db) == []
    db.call("sweep_step")
    assert followers(db) == ([] if commits else ["then"])
    finish(db, members(db), "completed")
    assert followers(db) == ["then"]


def test_an_old_snapshot_cannot_end_a_group_past_a_member(db, connect):
    group, closer = open_group(db, 0, closed=False), connect()
    closer.run("begin isolation level repeatable read; select 1")
    enqueue(db, "member", [{}], group_id=group)
    with raises("40001"):
        closer.call("close_job_group", group)


@LEVELS
def test_many_workers_finish_many_groups(db, weir_dsn, isolation):
    for _ in range(15):
        open_group(db, 8)

    def work(worker, index):
        while True:
            with worker.transaction():
                if not (jobs := members(worker, random.Random(index).randint(1, 5))):
                    return
                finish(worker, jobs, "completed"), finish(worker, jobs, "completed")

    race(weir_dsn, 5, work, isolation)
    assert followers(db) == ["then"] * 15


def test_a_killed_workers_members_come_back_and_the_group_ends_once(db, worker):
    group = db.call("open_job_group", Jsonb({"job": "empty"}))
    enqueue(db, "exclusive", [{"n": n} for n in range(3)], group_id=group)
    db.call("close_job_group", group)
    first = worker("--lease", 1)
    wait_until(lambda: db.rows("select from runs"))
    first.kill()
    db.run("create table go ()")
    assert worker("--until-empty").wait() == 0
    assert db.column("select status from weir.jobs where job = 'empty'") == ["completed"]
    assert db.row("select status, completed from weir.job_groups") == ("completed", 3)
