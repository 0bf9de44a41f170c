"""Run by Django's test runner and by pytest-django, on the test database that they build."""

import threading
from contextlib import suppress
from datetime import timedelta
from io import StringIO
from unittest import mock

from asgiref.sync import async_to_sync
from django.contrib.auth.models import User
from django.core.management import CommandError, call_command
from django.db import DatabaseError, connection, transaction
from django.test import SimpleTestCase, TestCase, TransactionTestCase
from django.utils.translation import gettext_lazy

import pgweir
from mailer import tasks
from mailer.jobs import echo, sign_up
from pgweir.compat import django_tasks as compat
from pgweir.compat.django_tasks import signals
from pgweir.contrib.django import get_weir
from pgweir.contrib.django.checks import problems
from pgweir.contrib.django.connection import DjangoWeir
from pgweir.contrib.django.jobs import jobs
from pgweir.contrib.django.testing import Clock, run_due_jobs


def scalar(query):
    with connection.cursor() as cursor:
        cursor.execute(query)
        return cursor.fetchone()[0]


def hit(max_hits=1, client=None):
    try:
        return (client or get_weir()).rate_limit("login", max_hits, "1 hour").spend().ok
    except pgweir.RateLimitExceeded:
        return False


class Clean:
    def test_nothing_is_left_by_the_twin_of_this_test(self):
        self.assertEqual(get_weir().credits("ann").add(5, gettext_lazy("Yes")).balance, 5)
        self.assertEqual([hit(), hit()], [True, False])
        sign_up.enqueue("ann")
        self.assertEqual(scalar("select count(*) from weir.jobs"), 1)

    test_twin = test_nothing_is_left_by_the_twin_of_this_test

    def test_a_client_of_ones_own_leaves_no_hit_for_its_twin(self):
        with pgweir.Weir() as weir:
            own = weir.using(connection)
            with suppress(ZeroDivisionError), transaction.atomic():
                self.assertTrue(hit(client=own))
                raise ZeroDivisionError
            self.assertFalse(hit(client=own))

    test_own_twin = test_a_client_of_ones_own_leaves_no_hit_for_its_twin

    def test_a_job_goes_with_its_atomic_block(self):
        with suppress(ZeroDivisionError), transaction.atomic():
            sign_up.enqueue("lost")
            raise ZeroDivisionError
        with transaction.atomic():
            kept = sign_up.enqueue("kept")
        word = echo.enqueue("hello")
        self.assertEqual([job.status for job in run_due_jobs(jobs)], ["completed"] * 2)
        self.assertEqual((kept.result(0), word.result(0)), (User.objects.get().pk, "hello"))

    def test_a_hit_outlives_rollbacks_and_counts_once(self):
        with suppress(ZeroDivisionError), transaction.atomic(), transaction.atomic():
            hit(2)
            raise ZeroDivisionError
        self.assertEqual([hit(2), hit(2)], [True, False])

    async def test_async_enqueue(self):
        handle = await echo.enqueue_async("hello")
        self.assertEqual((await handle.read_async()).job, "echo")

    def test_the_clock_moves_for_side_calls_too(self):
        get_weir().credits("ann").add(1)
        with Clock() as clock:
            self.assertEqual([hit(), hit()], [True, False])
            clock.advance("2 hours")
            self.assertTrue(hit())
        self.assertIsNone(scalar("select to_regclass('weir_private.test_clock')"))


class InTransaction(Clean, TestCase):
    pass


class Committing(Clean, TransactionTestCase):
    def test_other_clients_go_to_the_test_database(self):
        pgweir.Weir().credits("ann").add(3)
        self.assertEqual(get_weir().credits("ann").balance(), 3)

    def test_flush_asks_first_and_leaves_the_ledger_guarded(self):
        get_weir().credits("ann").add(3)
        for answer, balance in [("no", 3), ("yes", 0)]:
            with mock.patch("builtins.input", return_value=answer):
                call_command("flush", stdout=StringIO())
            self.assertEqual(get_weir().credits("ann").balance(), balance)
        with self.assertRaises(DatabaseError):
            scalar("truncate weir_private.credit_entries cascade")

    def test_flush_keeps_a_lifecycle_and_drops_its_history(self):
        definition = pgweir.Definition(
            "user",
            table="auth_user",
            column="last_name",
            initial="new",
            states={"new": pgweir.State(), "old": pgweir.State()},
            transitions={"age": pgweir.Transition(["new"], "old")},
        )
        get_weir().define_lifecycle(definition)
        self.addCleanup(scalar, "select weir.detach_lifecycle('user')")
        for _ in range(2):
            user = User.objects.create(pk=1, last_name="new")
            get_weir().lifecycle("user").subject(user).apply("age")
            call_command("flush", interactive=False)
            self.assertEqual(scalar("select count(*) from weir_private.history"), 0)

    def test_the_role_is_assumed_without_a_startup_option(self):
        options = connection.settings_dict["OPTIONS"]
        with mock.patch.dict(options, assume_role="pg_monitor"), DjangoWeir().connect() as own:
            self.assertEqual(own.execute("select current_user").fetchone(), ("pg_monitor",))
            self.assertFalse(own.info.options)

    @mock.patch("pgweir.contrib.django.sources.is_testing", lambda: False)  # so that it pools
    def test_rotated_passwords_leave_nothing_behind(self):
        self.addCleanup(pgweir.Executor(get_weir()._executor.inner._side).close)
        hit()
        threads = threading.active_count()
        for password in "abc":
            with mock.patch.dict(connection.settings_dict, PASSWORD=password):
                hit()
                with DjangoWeir().connect() as own:
                    self.assertEqual(own.info.password, password)
        self.assertLessEqual(threading.active_count(), threads)

    def test_commands(self):
        printed = StringIO()
        call_command("pgweir_sweep", stdout=printed)
        call_command("pgweir_doctor", "--json", stdout=printed)
        self.assertRegex(printed.getvalue(), r'(?s)Swept.*"healthy": true')
        with self.assertRaisesMessage(CommandError, "soon"):
            call_command("pgweir_doctor", "--patience", "soon")


class Definitions(SimpleTestCase):
    def test_each_mismatch_is_found(self):
        field = User._meta.get_field("username")
        definition = {
            "column": "username",
            "states": {"new": {"stamps": ["last_login"]}, "x" * 151: {"ttl": {"column": "life"}}},
            "transitions": {},
        }
        with mock.patch.multiple(field, default="old", _choices=[("new", "New")]):
            found = [id for id, _ in problems(User, definition)]
        self.assertEqual(found, ["E001", "E002", "E003", "E004"])
        self.assertEqual([*problems(User, definition | {"states": {"new": {}}})], [])


class Tasks(TransactionTestCase):
    def observe(self, task, backend, args, kwargs):
        """What a user can see of one task, from its enqueue to its end."""
        heard = []

        def hear(signal, task_result, **more):
            heard.append((signal, task_result.status, task_result.attempts))

        for signal in (signals.task_enqueued, signals.task_started, signals.task_finished):
            signal.connect(hear)
        with self.assertLogs(compat.PACKAGE, "DEBUG"):
            result = task.using(backend=backend).enqueue(*args, **kwargs)
            if backend == "default":
                run_due_jobs()
                result.refresh()
        self.assertLessEqual(result.enqueued_at, result.started_at)
        self.assertLessEqual(result.last_attempted_at, result.finished_at)
        ending = [e.exception_class for e in result.errors] or result.return_value
        return heard, result.status, result.attempts, result.args, result.kwargs, ending

    def test_they_behave_as_under_djangos_own_backend(self):
        for task, *call in [
            (tasks.describe, [(1, 2), b"text"], {"zebra": {"long": 1, "a": 2}, "task": None}),
            (tasks.attempt, [], {}),
            (tasks.fail, [], {}),
            (tasks.fail, [True], {}),
        ]:
            ours, theirs = (self.observe(task, name, *call) for name in ("default", "reference"))
            self.assertEqual(ours, theirs)

    def test_they_join_the_transaction_and_keep_to_priority_and_time(self):
        with transaction.atomic():
            lost = tasks.describe.enqueue()
            transaction.set_rollback(True)
        for missing in (lost.id, "nonsense", "9" * 30, str(echo.enqueue("no task").job_id)):
            with self.assertRaises(compat.exceptions.TaskResultDoesNotExist):
                tasks.describe.get_result(missing)
        with Clock() as clock:
            later = tasks.describe.using(run_after=clock.now() + timedelta(hours=1)).enqueue()
            low = tasks.describe.using(priority=-5).enqueue()
            high = async_to_sync(tasks.describe.using(priority=5, queue_name="q").aenqueue)()
            ran = [str(job.job_id) for job in run_due_jobs() if job.job != "echo"]
            self.assertEqual(ran, [high.id, low.id])
            found = async_to_sync(tasks.describe.aget_result)(later.id)
            self.assertEqual((found.status, found.task), ("READY", later.task))
            clock.advance("1 hour")
            self.assertEqual([str(job.job_id) for job in run_due_jobs()], [later.id])

    def test_retries_are_an_option_and_an_unknown_task_waits_for_a_deploy(self):
        result = tasks.fail.using(backend="patient").enqueue()
        unknown = get_weir().enqueue("tasks.default", {"task": "os.getpid"}).job_id
        with Clock() as clock, self.assertLogs(compat.PACKAGE):
            for status in ("READY", "FAILED"):
                clock.advance("1 minute")
                run_due_jobs()
                result.refresh()
                self.assertEqual(result.status, status)
        self.assertEqual((result.attempts, len(result.errors)), (2, 2))
        self.assertIn("newer worker: os.getpid is not a task", get_weir().get_job(unknown).reason)
