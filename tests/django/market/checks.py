"""Run by Django's own test runner, on the migrations that makemigrations wrote."""

import pickle
import tempfile
from datetime import timedelta
from unittest import mock, skipUnless

import django
from django.contrib.auth.models import AnonymousUser, Permission, User
from django.core.management import call_command
from django.db import DatabaseError, DataError, connection, models, transaction
from django.forms import modelform_factory
from django.test import TestCase
from django.utils import timezone

import pgweir
from market.models import Advert, CarAdvert, Note
from pgweir.contrib.django import get_weir, signals
from pgweir.contrib.django.models import ModelTransition


def codes(result):
    return [denial.code for denial in result.denials]


class Models(TestCase):
    def setUp(self):
        self.user = User.objects.create(username="ann")

    def make(self, title="bike", model=Advert, **more):
        return model.objects.create(seller=self.user, title=title, **more)

    def listen(self, *which):
        heard = []

        def note(signal, instance, source, target, **_):
            heard.append((signal, instance.status, source, target))

        for signal in which:
            signal.connect(note, Advert)
            self.addCleanup(signal.disconnect, note, Advert)
        return heard

    def test_stale_saves_undo_nothing(self):
        made = Advert(seller=self.user, title="a", status="ended")
        made.status = "draft"
        Advert.objects.bulk_create([made])
        for stale in (made, self.make(model=CarAdvert)):
            type(stale).objects.get(pk=stale.pk).apply_transition("show")
            stale.title = "new"
            stale.save()
            stale.refresh_from_db()
            self.assertEqual((stale.title, stale.status), ("new", "live"))
            self.assertIsNotNone(stale.shown_at)

    def test_a_move_keeps_unsaved_edits(self):
        advert = self.make()
        advert.title = "edited"
        advert.tags.append("red")
        advert.apply_transition("show")
        advert.rollback_transition()
        self.assertEqual(Advert.objects.get().title, "bike")
        advert.save()
        self.assertEqual(Advert.objects.values_list("title", "tags").get(), ("edited", ["red"]))

    def test_signals_and_auto_now_skip_a_replay(self):
        pre, post, back = signals.pre_transition, signals.post_transition, signals.post_rollback
        advert, heard = self.make(), self.listen(pre, post, back)
        created = advert.updated_at
        advert.apply_transition("show", idempotency_key="k")
        moved = advert.updated_at
        self.assertEqual(heard, [(pre, "draft", "draft", "live"), (post, "live", "draft", "live")])
        self.assertTrue(advert.apply_transition("show", idempotency_key="k").replayed)
        self.assertTrue(created < moved == advert.updated_at)
        advert.rollback_transition()
        self.assertEqual(
            [h for h in heard[2:] if h[0] is not pre], [(back, "draft", "live", "draft")]
        )

    def test_conditions_see_the_stored_row(self):
        advert = self.make(title="")
        self.assertEqual([codes(b) for b in advert.buttons()], [["condition_failed"]])
        advert.title = "unsaved"
        with self.assertRaisesMessage(pgweir.TransitionDenied, "has_title"):
            advert.apply_transition("show")

    def test_permissions(self):
        advert = self.make(status="live")
        for user in (None, AnonymousUser(), self.user):
            button = next(b for b in advert.buttons(user) if b.transition == "end")
            with self.assertRaises(pgweir.TransitionDenied) as caught:
                advert.apply_transition("end", user=user)
            self.assertEqual([codes(button), caught.exception.codes], [["permission_denied"]] * 2)
        self.user.user_permissions.add(Permission.objects.get(codename="change_advert"))
        advert.apply_transition("end", user=User.objects.get())
        self.assertEqual(advert.subject().history()[0].actor, f"auth.user:{self.user.pk}")
        self.assertTrue(self.make(status="live").apply_transition("end", system=True))

    def test_a_rollback_needs_the_permission_of_each_move_that_it_undoes(self):
        moderator = User.objects.create(username="bo", is_superuser=True)
        advert, heard = self.make(), self.listen(signals.post_rollback)
        created = advert.subject().history()[0].history_id
        advert.apply_transition("show", user=self.user)
        advert.apply_transition("end", user=moderator)
        for options in ({}, {"user": self.user}, {"user": self.user, "to_history_id": created}):
            with self.assertRaises(pgweir.RollbackDenied) as caught:
                advert.rollback_transition(**options)
            self.assertEqual(caught.exception.codes, ["permission_denied"])
        self.assertEqual((advert.status, Advert.objects.get().status), ("ended", "ended"))
        self.assertEqual((len(advert.subject().history()), heard), (3, []))

        self.assertEqual(advert.rollback_transition(user=moderator).to_state, "live")
        advert.apply_transition("end", user=moderator)
        self.assertEqual(advert.rollback_transition(system=True).to_state, "live")
        self.assertEqual(advert.rollback_transition(user=self.user).to_state, "draft")

    def declare(self, **transitions):
        """Gives the model other rules than those that the database was migrated with."""
        self.enterContext(mock.patch.dict(Advert.lifecycles[0].transitions, transitions))

    def test_each_permission_sees_the_row_before_its_own_move(self):
        seen = []

        def note(advert, user):
            seen.append(advert.status)
            return True

        advert = self.make()
        created = advert.subject().history()[0].history_id
        self.declare(
            show=ModelTransition(["draft"], "live", permission=note),
            end=ModelTransition(["live"], "ended", permission=note),
        )
        for transition in ("show", "end"):
            advert.subject().apply(transition)
        advert.rollback_transition(user=self.user, to_history_id=created)
        self.assertEqual(seen, ["live", "draft"])
        self.assertEqual([h.kind for h in advert.subject().history()].count("rollback"), 1)

    def test_a_transition_that_only_the_database_knows_is_denied(self):
        live, ended = self.make(status="live"), self.make(status="live")
        ended.subject().apply("end")
        self.declare()
        del Advert.lifecycles[0].transitions["end"]
        for call in (lambda: live.apply_transition("end"), ended.rollback_transition):
            with self.assertRaises(pgweir.Denied) as caught:
                call()
            self.assertEqual(caught.exception.codes, ["unknown_transition"])

    def test_a_receiver_that_raises_leaves_the_instance_as_it_was(self):
        def refuse(**_):
            raise RuntimeError

        advert = self.make()
        signals.post_transition.connect(refuse, Advert)
        self.addCleanup(signals.post_transition.disconnect, refuse, Advert)
        with self.assertRaises(RuntimeError):
            advert.apply_transition("show", changes={"title": "changed"})
        advert.save()
        self.assertEqual((advert.status, Advert.objects.get().title), ("draft", "bike"))

    async def test_async_forms(self):
        advert = await Advert.objects.acreate(seller=self.user, title="a")
        self.assertEqual(await Advert.objects.abuttons(), {advert.pk: await advert.abuttons()})
        await advert.aapply_transition("show")
        await advert.arollback_transition()
        [result] = await Advert.objects.all().aapply_transition("show")
        self.assertEqual((advert.status, result.to_state), ("draft", "live"))

    def test_the_orms_writes_raise_our_exceptions(self):
        self.make(status="live"), self.make(status="live")
        for kind, write in [
            (pgweir.QuotaExceeded, lambda: self.make(status="live")),
            (pgweir.DirectStateWrite, lambda: Advert.objects.update(status="ended")),
            (pgweir.WeirError, lambda: self.make(status="limbo")),
            (pgweir.WeirError, lambda: self.make(status="featured")),
        ]:
            with self.assertRaises(kind) as caught, transaction.atomic():
                write()
            self.assertIsInstance(pickle.loads(pickle.dumps(caught.exception)), DatabaseError)
        with self.assertRaises(DataError) as caught:
            self.make(title="x" * 51)
        self.assertNotIsInstance(caught.exception, pgweir.WeirError)

    def test_a_form_shows_a_full_quota(self):
        form = modelform_factory(Advert, fields=["seller", "status"])
        data = {"seller": self.user.pk, "status": "live"}
        first = form(data).save()
        form(data).save()
        other = Advert.objects.create(seller=User.objects.create(), status="live")
        self.assertTrue(form(data, instance=first).is_valid())
        for instance in (None, other, CarAdvert()):
            self.assertTrue(form(data, instance=instance).has_error("__all__", "quota_exceeded"))
        self.assertEqual(Advert.objects.count(), 3)

    def test_bulk(self):
        rows = [self.make(title) for title in ("a", "", "b", "c")]
        heard = self.listen(signals.post_transition)
        for titled in (Advert.objects.all(), Advert.objects.exclude(title="")):
            with self.assertRaises(pgweir.TransitionDenied):
                titled.apply_transition("show", atomic=True)
        results = Advert.objects.order_by("-pk").apply_transition("show")
        self.assertEqual(
            [codes(r) for r in results], [[], [], ["condition_failed"], ["quota_exceeded"]]
        )
        self.assertEqual(len(heard), 2)
        self.assertEqual(Advert.objects.filter(updated_at__gt=rows[-1].updated_at).count(), 2)
        self.assertEqual(Advert.objects.none().apply_transition("show"), [])
        with self.assertNumQueries(2):
            buttons = Advert.objects.order_by("pk")[:2].buttons(self.user)
        self.assertEqual(buttons, {row.pk: row.buttons(self.user) for row in rows[:2]})

    def test_filters(self):
        draft, live = self.make(), self.make(model=CarAdvert, status="live").advert_ptr
        draft.subject().freeze()
        entered, rows = live.subject().status().entered_at, Advert.objects
        self.assertEqual([rows.frozen().get(), rows.frozen(False).get()], [draft, live])
        self.assertEqual(rows.entered_before(entered).get(), draft)
        self.assertEqual(rows.expiring_before(timezone.now() + timedelta(31)).get(), live)
        self.assertFalse(rows.expiring_before(timezone.now() + timedelta(29)))
        self.assertEqual(CarAdvert.objects.with_status().get().weir_entered_at, entered)

    def test_factories_and_fixtures_make_rows_in_any_state(self):
        get_weir().credits(self.user).add(5)  # which the operator pages' models can see
        with Advert.importing():
            self.make(model=CarAdvert, status="featured")
        with tempfile.NamedTemporaryFile(suffix=".json") as file:
            call_command("dumpdata", output=file.name, verbosity=0)
            Advert.objects.all().delete()
            call_command("loaddata", file.name, verbosity=0)
        self.assertEqual(CarAdvert.objects.get().status, "featured")
        with self.assertRaises(pgweir.WeirError):
            self.make(status="featured")

    def test_saving_before_the_schema_is_there(self):
        connection.cursor().execute("alter schema weir rename to elsewhere")
        note = Note.objects.create()
        note.text = "saved"
        note.save()
        self.assertEqual(Note.objects.get().text, "saved")

    @skipUnless(django.VERSION >= (6, 1), "needs fetch modes")
    def test_the_fetch_mode_is_kept(self):
        self.make(), self.make()
        with self.assertNumQueries(2):
            [row.seller for row in Advert.objects.fetch_mode(models.FETCH_PEERS)]
