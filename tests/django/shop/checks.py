"""Run by Django's own test runner, on the test database that it builds from the migrations."""

from contextlib import suppress

from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import DatabaseError, connection, transaction
from django.test import TestCase, TransactionTestCase

import pgweir
from pgweir.contrib.django import get_weir
from shop.models import Listing

LIST = "/admin/shop/listing/"


class Transactions(TransactionTestCase):
    def test_commit_rollback_and_savepoints(self):
        credits = pgweir.Weir().using(connection).credits("saver")
        with suppress(ZeroDivisionError), transaction.atomic():
            credits.add(1)  # the first statement of the block
            raise ZeroDivisionError
        with transaction.atomic():
            credits.add(2)
            with self.assertRaises(pgweir.InvalidArgument), transaction.atomic():
                credits.add(4)
                credits.add(-1)
            with self.assertRaises(pgweir.InsufficientCredits):
                credits.deduct(100)
        self.assertEqual(credits.balance(), 2)

    def test_a_hold_block_does_not_hide_the_error_that_aborted_it(self):
        credits = get_weir().credits("holder")
        credits.add(10)
        User.objects.create(username="twin")
        for fail, message in [
            (lambda: connection.cursor().execute("select 1 / 0"), "division by zero"),
            (lambda: User.objects.create(username="twin"), "duplicate key"),
        ]:
            raises = self.assertRaisesMessage(DatabaseError, message)
            with raises, transaction.atomic(), credits.hold(5):
                fail()
        self.assertEqual(credits.available(), 10)

    def test_retry(self):
        def pay():
            with transaction.atomic(), connection.cursor() as cursor:
                cursor.execute("set transaction isolation level repeatable read")
                seen.append(get_weir().credits("payer").balance())
                if len(seen) == 1:
                    with pgweir.Weir(dsn, pool_size=0) as rival:
                        rival.credits("payer").add(10)
                get_weir().credits("payer").deduct(10)

        connection.ensure_connection()
        seen, dsn = [], connection.connection.info.dsn
        pgweir.retry(pay)
        self.assertEqual(seen, [0, 10])

    def test_migrating_backwards_and_forwards(self):
        call_command("migrate", "shop", "zero", verbosity=0)
        call_command("migrate", verbosity=0)
        self.assertTrue(Listing.objects.create().apply_transition("publish"))


class Models(TestCase):
    def test_a_transition_refreshes_the_instance_and_a_stale_save_undoes_nothing(self):
        listing = Listing.objects.create(title="old")
        stale, also_stale = Listing.objects.get(), Listing.objects.defer("title").get()
        listing.apply_transition("publish")
        self.assertEqual(listing.status, "active")
        also_stale.save()
        stale.title = "new"
        stale.save()
        stale.save()
        self.assertEqual(
            Listing.objects.values_list("title", "status", "published_at").get(),
            ("new", "active", listing.published_at),
        )
        listing.rollback_transition()
        self.assertEqual((listing.status, listing.published_at), ("draft", None))

    def test_assigning_the_state_is_refused_not_ignored(self):
        listing = Listing.objects.create()
        listing.status = "active"
        with self.assertRaisesMessage(DatabaseError, "apply_transition"):
            listing.save()

    def test_an_instance_is_an_owner_an_actor_or_a_subject(self):
        user, listing = User.objects.create(), Listing.objects.create(status="active")
        self.assertEqual(get_weir().credits(user).owner, f"auth.user:{user.pk}")
        with suppress(ZeroDivisionError), transaction.atomic():
            get_weir().lifecycle("listing").subject(listing).apply("bump", actor=user)
            self.assertEqual(listing.subject().history()[0].actor, f"auth.user:{user.pk}")
            raise ZeroDivisionError
        with self.assertRaisesMessage(pgweir.TransitionDenied, "rate limit"):
            listing.apply_transition("bump", actor=user)
        with self.assertRaises(pgweir.InvalidArgument):
            get_weir().credits(User())


class Admin(TestCase):
    def setUp(self):
        self.client.force_login(User.objects.create_superuser("root"))
        self.one, self.two = (Listing.objects.create(title=t) for t in ("<i>one", "<i>two"))

    def act(self, action, *rows, **more):
        data = {"action": action, "_selected_action": [row.pk for row in rows], "index": 0, **more}
        return self.client.post(LIST, data, follow=True)

    def test_actions_report_each_refusal(self):
        page = self.act("transition_publish", self.one, self.two)
        self.assertContains(page, "Publish: done for 1.")
        self.assertContains(
            page, "At most 1 listing can be “Active” for seller “1”.<br>&lt;i&gt;one"
        )
        self.assertNotContains(page, "transition_expire")
        self.assertContains(self.act("transition_close", self.two), "needs a reason")
        self.assertContains(
            self.act("transition_close", self.two, reason="x" * 1001), "limit is 1000"
        )
        self.assertContains(self.act("transition_close", self.two, reason="sold"), "done for 1")

    def test_freezing(self):
        self.assertContains(self.act("freeze", self.one, until="soon"), "valid date")
        self.act("freeze", self.one, until="2999-01-01T00:00", reason="review")
        self.assertContains(self.act("transition_publish", self.one), "frozen until Jan. 1, 2999")
        self.act("unfreeze", self.one)
        self.assertFalse(self.one.subject().status().frozen)

    def test_a_refused_save_is_a_form_error(self):
        self.one.apply_transition("publish")
        other = Listing.objects.create(title="other", seller=2, status="active")
        for url, status, error in [
            ("add/", "active", "not one of the available choices"),
            (f"{other.pk}/change/", "ignored", "At most 1 listing"),
        ]:
            page = self.client.post(LIST + url, {"title": "typed", "seller": 1, "status": status})
            self.assertContains(page, error)
            self.assertContains(page, 'value="typed"')

        rows = {"form-TOTAL_FORMS": 1, "form-INITIAL_FORMS": 1, "form-0-id": other.pk}
        page = self.client.post(LIST, rows | {"form-0-seller": 1, "_save": 1})
        self.assertContains(page, "At most 1 listing")

    def test_a_list_that_is_refused_only_when_saved_keeps_its_edits(self):
        data = {"form-TOTAL_FORMS": 2, "form-INITIAL_FORMS": 2, "_save": 1}
        for n in range(2):
            row = Listing.objects.create(title="other", seller=n + 2, status="active")
            data |= {f"form-{n}-id": row.pk, f"form-{n}-seller": 77}
        forms = self.client.post(LIST, data).context["cl"].formset.forms
        self.assertEqual(
            [(f["seller"].value(), bool(f.errors)) for f in forms], [("77", False), ("77", True)]
        )
        self.assertFalse(Listing.objects.filter(seller=77).exists())

    def test_a_viewer_gets_no_actions(self):
        viewer = User.objects.create(username="viewer", is_staff=True)
        viewer.user_permissions.set(
            viewer.user_permissions.model.objects.filter(codename="view_listing")
        )
        self.client.force_login(viewer)
        self.act("transition_publish", self.one)
        self.assertEqual(self.one.subject().status().state, "draft")
