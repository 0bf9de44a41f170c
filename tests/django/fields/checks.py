"""Run by Django's own test runner."""

from datetime import UTC, datetime
from unittest import mock

from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.db import transaction
from django.test import TestCase
from django.test.utils import isolate_apps
from django_fsm import ConcurrentTransition, ConcurrentTransitionMixin

from fields.models import Invoice, Stall
from pgweir import QuotaExceeded, TransitionDenied
from pgweir.contrib.django import checks, get_weir
from pgweir.contrib.django.models import LifecycleMixin
from pgweir.contrib.django.wording import Words


class Fields(TestCase):
    def test_the_rules_hold_without_migrations(self):
        Stall.objects.create(town="Ulm", status="open")
        with self.assertRaises(QuotaExceeded), transaction.atomic():
            Stall.objects.create(town="ULM", status="open")
        self.assertEqual(checks.check_lifecycles() + checks.check_databases(["default"]), [])

    def test_a_state_from_a_db_default_is_not_written_back(self):
        (stale,) = Stall.objects.bulk_create([Stall(town="Ulm")])
        Stall.objects.get().apply_transition("open")
        stale.save()
        self.assertEqual(Stall.objects.get().status, "open")

    def test_full_clean_finds_a_quota_on_a_generated_field(self):
        Stall.objects.create(town="Ulm", status="open")
        moving = Stall.objects.create(town="Bonn", status="open")
        moving.town = "ULM"
        for stall in (moving, Stall(town="ULM", status="open")):
            with self.assertRaisesMessage(ValidationError, "can be “Open” for area “ulm”."):
                stall.full_clean()

    def test_changes_take_fields_and_conditions_see_them(self):
        stall, ann = Stall.objects.create(town="Ulm"), User.objects.create()
        with self.assertRaises(TransitionDenied) as caught:
            stall.apply_transition("open", changes={"town": ""})
        self.assertEqual(
            Words(Stall, []).refusal(caught.exception), "One of its conditions is not met."
        )
        stall.apply_transition("open", changes={"keeper": ann, "town": "ULM"})
        self.assertEqual((stall.keeper, stall.town), (ann, "ULM"))

    def test_importing_sets_the_stamps_that_are_missing(self):
        then = datetime(2001, 1, 1, tzinfo=UTC)
        with Stall.importing():
            Stall.objects.create(status="open")
            Stall.objects.bulk_create(
                [Stall(status="open"), Stall(status="open", opened_at=then), Stall()]
            )
        stamps = Stall.objects.order_by("pk").values_list("opened_at", flat=True)
        self.assertEqual([stamp and stamp > then for stamp in stamps], [True, True, False, None])

    def test_a_model_can_choose_its_key_but_not_anothers(self):
        self.assertEqual(get_weir().credits(Stall(pk=7)).owner, "stall:7")
        for key in ("auth.user", "a:b"):
            with mock.patch.object(Stall, "weir_key", key):
                self.assertEqual([e.id for e in checks.check_lifecycles()], ["pgweir.E008"])

    async def test_a_key_can_be_looked_up_from_async_code(self):
        with mock.patch.dict("pgweir.contrib.django.keys._known", clear=True):
            self.assertEqual(get_weir().credits(User(pk=7)).owner, "auth.user:7")


class DjangoFsm(TestCase):
    def test_old_and_new_moves_keep_the_optimistic_lock(self):
        invoice = Invoice.objects.create()
        stale = Invoice.objects.get()
        invoice.note = "edited"
        invoice.apply_transition("pay")
        invoice.save()
        stale.void()
        with self.assertRaises(ConcurrentTransition), transaction.atomic():
            stale.save()
        self.assertEqual(Invoice.objects.values_list("status", "note").get(), ("paid", "edited"))

    @isolate_apps("fields")
    def test_the_order_of_bases_that_would_lose_the_lock_is_an_error(self):
        class Backwards(LifecycleMixin, ConcurrentTransitionMixin):
            pass

        found = checks._placement_problems(Backwards, {"name": "x"})
        self.assertEqual([code for code, _ in found], ["E007"])
