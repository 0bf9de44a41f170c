"""Each private name of Django in pgweir.compat still does what pgweir needs."""

from unittest import mock

from django.contrib.admin import AdminSite
from django.db import connection, transaction
from django.db.migrations.autodetector import MigrationAutodetector
from django.db.migrations.graph import MigrationGraph
from django.db.migrations.state import ProjectState
from django.http import StreamingHttpResponse
from django.test import SimpleTestCase, TestCase
from django.test.utils import setup_test_environment, teardown_test_environment

from compat.models import Note, heard
from pgweir.compat import django as compat


class Rows(TestCase):
    def setUp(self):
        heard.clear()

    def test_bulk_writes_are_heard_of(self):
        Note.objects.bulk_update(Note.objects.bulk_create([Note()]), ["text"])
        self.assertEqual(heard, [None, ["text"]])

    def test_a_fixtures_row_is_heard_of(self):
        Note().save()
        Note().save_base(raw=True)
        self.assertEqual(heard, ["default"])

    def test_a_save_writes_only_the_chosen_values(self):
        Note(Note.objects.create(text="old", fixed="old").pk, "new", "new").save()
        self.assertEqual(Note.objects.values_list("text", "fixed").get(), ("new", "old"))
        self.assertEqual(heard, [(Note, "default")])

    def test_a_queryset_forgets_its_rows_and_sees_an_insert(self):
        notes = Note.objects.all()
        self.assertEqual(len(notes), 0)
        compat.insert(Note.objects.all(), Note(pk=1), Note._meta.concrete_fields)
        compat.forget_rows(notes)
        self.assertEqual(len(notes), 1)
        compat.delete(notes)
        self.assertFalse(Note.objects.exists())

    def test_a_tests_own_savepoints_are_told_from_the_test_cases(self):
        self.assertTrue(compat.is_in_test_case(connection))
        self.assertEqual([*compat.savepoints_of_test(connection)], [])
        with transaction.atomic(), transaction.atomic(savepoint=False):
            self.assertEqual(len([*compat.savepoints_of_test(connection)]), 1)


class Others(SimpleTestCase):
    def test_the_test_environment_is_noticed(self):
        teardown_test_environment()
        outside = compat.is_testing()
        setup_test_environment()
        self.assertEqual((outside, compat.is_testing()), (False, True))

    def test_a_closed_response_calls_back(self):
        response, callback = StreamingHttpResponse([]), mock.Mock()
        compat.call_on_close(response, callback)
        response.close()
        callback.assert_called_once_with()

    def test_the_autodetector_asks_for_more_changes(self):
        graph, state, add_changes = MigrationGraph(), ProjectState(), mock.Mock()
        others = type("Others", (MigrationAutodetector,), {})
        compat.add_to_every_autodetector(add_changes)
        others(ProjectState(), state).changes(graph)
        add_changes.assert_called_once_with({}, graph, state)

    def test_every_admin_site_is_known(self):
        self.assertIn(AdminSite(name="other"), compat.admin_sites())
