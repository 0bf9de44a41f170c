"""Run by Django's own test runner."""

import re
from copy import deepcopy
from html import unescape
from io import StringIO
from unittest import mock

from django.contrib import admin
from django.contrib.admin import AdminSite
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Permission, User
from django.core.management import call_command
from django.db import connection, transaction
from django.forms import modelform_factory
from django.test import Client, TestCase

from backoffice.models import DEFINITIONS, Advert, Offer, Payout, Refund, Seller
from pgweir import DirectStateWrite
from pgweir.contrib.django import get_weir
from pgweir.contrib.django.checks import check_lifecycles

MARKUP = "<i>x"
PAGES = [
    "overview",
    "balance",
    "budget",
    "plan",
    "job",
    "lifecycle",
    "failedschedule",
    "quota",
    "limit",
]


def sql(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)


class Case(TestCase):
    @classmethod
    def setUpTestData(cls):
        for definition in [*DEFINITIONS, *Payout.declared_lifecycles()]:
            get_weir().define_lifecycle(definition)
        cls.root = User.objects.create_superuser("root")
        cls.seller = Seller.objects.create(name="Ann")
        cls.advert = Advert.objects.create(seller=cls.seller, title=MARKUP)

    def setUp(self):
        self.weir = get_weir()
        self.client.force_login(self.root)

    def log_in_with(self, *codenames):
        user = User.objects.create(username=f"staff {codenames}", is_staff=True)
        user.user_permissions.set(Permission.objects.filter(codename__in=codenames))
        self.client.force_login(user)

    def shows(self, page, *texts):
        self.assertNotContains(page, MARKUP)
        for text in texts:
            self.assertContains(page, text)


class Operators(Case):
    def get(self, model, follow=False, **query):
        return self.client.get(f"/admin/pgweir/{model}/", query, follow=follow)

    def act(self, model, show, reason="", **query):
        """Opens an action's question, and presses its button."""
        question = self.get(model, show=show, **query, follow=True).text
        address = unescape(re.search(r'method="post" action="(.*?show.*?)"', question)[1])
        form = dict(re.findall(r'name="(seen|asked_\w+|amount)" value="(.*?)"', question))
        return self.client.post(address, form | {"reason": reason}, follow=True)

    def test_each_page_needs_its_own_permission(self):
        for allowed in PAGES:
            self.log_in_with(f"view_{allowed}")
            statuses = {page: self.get(page).status_code for page in PAGES}
            self.assertEqual(statuses, dict.fromkeys(PAGES, 403) | {allowed: 200})
            self.assertEqual(len(self.client.get("/admin/").context["app_list"][0]["models"]), 1)
        self.assertEqual(self.get("limit", show="jobs").status_code, 404)

    def test_a_permission_shows_only_its_own_part_of_a_page(self):
        self.weir.credits(MARKUP).add(4321, MARKUP)
        self.weir.credits(MARKUP).set_budget(["team"], 8765)
        self.advert.apply_transition("publish", lifecycle="sale")
        parts = {
            "balance": ({"show": "customer", "owner": MARKUP}, "4,321"),
            "budget": ({"show": "customer", "owner": MARKUP}, "8,765"),
            "quota": ({"show": "lifecycle", "lifecycle": "sale"}, "1 of 1"),
            "failedschedule": ({"show": "lifecycle", "lifecycle": "sale"}, "Failed schedules</h2>"),
        }
        for model, (query, text) in parts.items():
            self.log_in_with(f"view_{model}")
            page = self.get(model, **query)
            self.assertEqual([t for _, t in parts.values() if t in page.text], [text])
            self.assertNotIn(MARKUP, page.text)
        self.assertEqual(self.get("failedschedule", show="subject").status_code, 403)
        self.log_in_with("view_budget", "add_credit")
        self.assertEqual(self.get("budget", show="statement.csv", owner=MARKUP).status_code, 403)
        self.assertEqual(self.get("budget", show="add-credit", owner=MARKUP).status_code, 403)

    def test_actions_have_permissions_and_are_logged(self):
        job_id = self.weir.enqueue(MARKUP, {"to": MARKUP}).job_id
        self.log_in_with("view_job", "cancel_job")
        self.assertNotContains(self.get("job"), "retry-job")
        self.shows(self.act("job", "cancel-job", job_id=job_id), "Cancelled job")
        retry = f"/admin/pgweir/job/?show=retry-job&job_id={job_id}"
        self.assertEqual(self.client.post(retry).status_code, 403)
        self.assertEqual(self.weir.get_job(job_id).status, "cancelled")
        self.client.force_login(self.root)
        self.shows(self.act("balance", "add-credit", "sorry", owner="a", amount=5), "Added 5 to")
        export = self.get("balance", show="statement.csv", owner="a").getvalue().decode()
        self.assertIn('"sorry","{""actor"": ""root""}"', export)
        self.assertEqual(LogEntry.objects.count(), 2)

    def test_an_action_needs_the_csrf_token(self):
        self.client = Client(enforce_csrf_checks=True)
        self.client.force_login(self.root)
        self.assertEqual(self.act("job", "pause-queue", name="q").status_code, 403)

    def test_an_error_leaves_the_requests_transaction_usable(self):
        self.shows(self.get("balance", show="customer", owner="a", amount="9" * 30), "amount")
        self.assertEqual(self.get("balance", show="customer", owner="x" * 5000).status_code, 400)
        self.weir.enqueue("mail")
        self.assertEqual(self.get("job", status="other").status_code, 400)
        self.assertEqual(self.get("overview").status_code, 200)

    def test_the_models_need_no_tables_and_no_new_migration(self):
        call_command("dumpdata", "pgweir", "--all", stdout=StringIO())
        call_command("makemigrations", "pgweir", "--check", "--dry-run", stdout=StringIO())


class Lifecycles(Case):
    def page(self, **query):
        return self.client.get(f"/admin/backoffice/advert/{self.advert.pk}/change/", query)

    def press(self, step, **data):
        url = f"/admin/backoffice/advert/{self.advert.pk}/lifecycle/"
        return self.client.post(url, {"step": step, **data}, follow=True)

    def states(self):
        return Advert.objects.values_list("status", "review").get(pk=self.advert.pk)

    def test_each_lifecycle_has_its_buttons(self):
        self.shows(self.page(), "Lifecycle: Sale", "Lifecycle: Review")
        self.assertNotContains(self.page(), "needs a reason")
        self.shows(self.press("transition_close:sale"), "needs a reason")
        self.shows(
            self.press("transition_close:sale", reason=MARKUP),
            "done.",
            "<td>Close</td>",
            "<td>root</td>",
        )
        self.press("transition_pass:review")
        self.assertEqual(self.states(), ("closed", "passed"))
        self.assertEqual(
            self.advert.subject("sale").history()[0].actor, f"auth.user:{self.root.pk}"
        )

    def test_a_freeze_shows_and_disables(self):
        page = self.press("freeze:sale", reason=MARKUP)
        self.shows(page, "Frozen until it is lifted")
        (sale,) = (p for p in page.context["pgweir_panels"] if p["lifecycle"] == "sale")
        disabled = {button["label"]: bool(button.get("against")) for button in sale["buttons"]}
        self.assertEqual(disabled, {"Close": True, "Publish": True, "Unfreeze": False})
        self.assertNotContains(self.press("unfreeze:sale"), "Frozen until")

    def test_a_press_from_a_stale_page_undoes_nothing_and_says_what_changed(self):
        def seen():
            return {"pgweir_seen": self.page().context["pgweir_seen"]}

        subject, unfrozen = self.advert.subject("sale"), seen()
        subject.freeze(reason="first", actor=self.root)
        page = self.press("freeze:sale", until="2999-01-01T00:00", **unfrozen)
        self.shows(page, "has changed since", "Frozen by root on", "(first)")
        frozen = seen()
        subject.freeze(reason="fraud")
        self.shows(self.press("unfreeze:sale", **frozen), "was refused", "(fraud)")
        self.assertEqual((subject.status().frozen, subject.status().frozen_until), (True, None))
        self.press("unfreeze:sale", reason="cleared", **seen())
        self.assertEqual(subject.history()[0].reason, "cleared")
        self.shows(self.press("transition_publish:sale", **frozen), "was refused")
        self.assertEqual(self.states()[0], "draft")

    def charge_the_sellers_id_for_publishing(self):
        sale = deepcopy(DEFINITIONS[0])
        sale["transitions"]["publish"]["costs"] = {"owner": "x", "amount": {"column": "seller_id"}}
        self.weir.define_lifecycle(sale)
        self.weir.credits("x").add(10**6)
        self.enterContext(mock.patch.dict(Advert.lifecycle_definition("default", "sale"), sale))

    def test_a_press_pays_no_amount_that_its_page_did_not_show(self):
        self.charge_the_sellers_id_for_publishing()
        seen = self.page().context["pgweir_seen"]
        Advert.objects.update(seller=Seller.objects.create(name="Bob"))
        page = self.press("transition_publish:sale", pgweir_seen=seen)
        self.shows(page, "was refused", "Someone changed the seller.")
        seen = page.context["pgweir_seen"]
        self.shows(self.press("transition_publish:sale", pgweir_seen=seen), "done.")

    def test_a_row_with_a_bad_amount_can_be_frozen_and_a_deleted_one_says_so(self):
        self.charge_the_sellers_id_for_publishing()
        Advert.objects.update(seller=Seller.objects.create(pk=-1, name="Bob"))
        self.shows(self.press("freeze:sale"), "is negative for subject", "Frozen until")
        self.advert.pk += 1
        self.shows(self.press("freeze:sale"), "Perhaps it was deleted")

    def test_a_stale_inline_neither_deletes_a_moved_row_nor_loses_an_edit(self):
        url = f"/admin/backoffice/seller/{self.seller.pk}/change/"
        (tick,) = re.findall(r'advert_set-0-DELETE" value="(.*?)"', self.client.get(url).text)
        rows = {"TOTAL_FORMS": 1, "INITIAL_FORMS": 1, "0-id": self.advert.pk, "0-title": "new"}
        data = {"name": "Ann"} | {f"advert_set-{name}": value for name, value in rows.items()}
        self.advert.apply_transition("publish", lifecycle="sale")
        self.shows(self.client.post(url, data | {"advert_set-0-DELETE": tick}), "changed its state")
        Advert.objects.update(seller=Seller.objects.create(name="Bob"))
        self.shows(self.client.post(url, data), "deleted or moved meanwhile")
        self.assertEqual(Advert.objects.get().title, MARKUP)

    def test_a_stale_list_and_a_row_that_is_not_frozen_are_refused(self):
        url = "/admin/backoffice/advert/"
        seen = self.client.get(url).context["action_form"]["pgweir_seen"].value()
        data = {"action": "unfreeze:sale", "_selected_action": self.advert.pk, "pgweir_seen": seen}
        self.shows(self.client.post(url, data, follow=True), "refused for 1. It is not frozen")
        self.advert.subject("sale").freeze()
        self.shows(self.client.post(url, data, follow=True), "has changed since")

    def test_freezing_and_unfreezing_have_permissions_of_their_own(self):
        self.log_in_with("change_advert")
        self.assertNotContains(self.page(), 'value="freeze:sale"')
        self.assertNotContains(self.client.get("/admin/backoffice/advert/"), "Freeze (sale)")
        self.shows(self.press("freeze:sale"), "do not have permission")
        self.log_in_with("change_advert", "freeze_advert")
        self.shows(self.press("freeze:sale"), "done.")
        self.shows(self.press("unfreeze:sale"), "do not have permission")

    def test_a_broken_constraint_is_a_refusal_everywhere(self):
        twin, last = (Advert.objects.create(seller=self.seller, title=t) for t in (MARKUP, "x"))
        sql("""set constraints all immediate;
               create unique index on backoffice_advert (title) where review = 'passed'""")
        ids, url = [self.advert.pk, twin.pk, last.pk], "/admin/backoffice/advert/"
        data = {"action": "transition_pass:review", "_selected_action": ids}
        self.shows(self.client.post(url, data, follow=True), "done for 2", "clash with another")
        self.shows(self.press("transition_pass:review"), "clash with another advert")
        edit = {"seller": self.seller.pk, "title": MARKUP}
        self.shows(self.client.post(f"{url}{last.pk}/change/", edit), "clash with another advert")

    def test_buttons_are_judged_on_the_stored_row_after_an_invalid_save(self):
        other = Seller.objects.create()
        url = f"/admin/backoffice/advert/{self.advert.pk}/change/"
        with mock.patch.object(Advert, "buttons", autospec=True, return_value=[]) as buttons:
            self.client.post(url, {"seller": other.pk, "title": ""})
        self.assertEqual(buttons.call_args.args[0].seller, self.seller)

    def test_inline_rows_are_tried_together_and_an_error_is_on_its_row(self):
        def save(*rows, saved):
            data = {"name": "Ann", "advert_set-TOTAL_FORMS": len(rows)}
            data["advert_set-INITIAL_FORMS"] = saved
            for n, row in enumerate(rows):
                data |= {f"advert_set-{n}-{name}": value for name, value in row.items()}
            return self.client.post(f"/admin/backoffice/seller/{self.seller.pk}/change/", data)

        self.advert.apply_transition("publish", lifecycle="sale")
        old, new = {"id": self.advert.pk, "title": "old"}, {"title": "new", "status": "active"}
        with mock.patch.dict(
            Advert.lifecycle_definition("default", "sale"), insert_states=["active"]
        ):
            page = save(old | {"DELETE": 1}, new, new, saved=1)
            (inline,) = page.context["inline_admin_formsets"]
            self.assertEqual([bool(form.errors) for form in inline.formset], [False, False, True])
            self.shows(page, "At most 1 advert can be “Active” for seller “Seller object")
            self.assertEqual(save(old | {"DELETE": 1}, new, saved=1).status_code, 302)
        self.assertEqual(Advert.objects.get().title, "new")

    def test_a_viewer_sees_but_cannot_press(self):
        url = self.page().context["pgweir_url"]
        self.shows(self.client.get(url, {"step": "freeze:sale"}, follow=True), "Nothing was done")
        self.log_in_with("view_advert")
        self.shows(self.page(history_sale="x"), "Lifecycle: Sale")
        self.assertNotContains(self.page(), 'name="step"')
        self.assertEqual(self.press("transition_publish:sale").status_code, 403)

    def test_a_bulk_action_names_every_refused_row(self):
        Advert.objects.bulk_create(Advert(seller=self.seller, title=MARKUP) for _ in range(29))
        ids = list(Advert.objects.values_list("pk", flat=True))
        data = {"action": "transition_publish:sale", "_selected_action": ids, "index": 0}
        page = self.client.post("/admin/backoffice/advert/", data, follow=True)
        done, refused = map(str, page.context["messages"])
        self.assertEqual((done, refused.count("&lt;i&gt;x")), ("Publish (sale): done for 1.", 29))
        self.shows(page, "refused for 29. At most 1 advert")

    def test_an_inline_leaves_the_state_alone(self):
        for site in ("admin", "plain"):
            row = {"id": self.advert.pk, "title": site, "status": "active", "review": "passed"}
            data = {f"advert_set-0-{name}": value for name, value in row.items()}
            data |= {"name": "Ann", "advert_set-TOTAL_FORMS": 1, "advert_set-INITIAL_FORMS": 1}
            self.client.post(f"/{site}/backoffice/seller/{self.seller.pk}/change/", data)
            self.assertEqual(Advert.objects.get().title, site)
            self.assertEqual(self.states(), ("draft", "unseen"))

    def test_a_new_inline_row_in_another_state_is_a_form_error(self):
        row = {"title": "typed", "status": "limbo", "review": "unseen"}
        data = {f"advert_set-0-{name}": value for name, value in row.items()}
        data |= {"name": "Bo", "advert_set-TOTAL_FORMS": 1, "advert_set-INITIAL_FORMS": 0}
        page = self.client.post("/admin/backoffice/seller/add/", data)
        self.shows(page, "limbo is not one of", 'value="typed"')

    def test_a_refusal_in_a_projects_own_action_is_a_message(self):
        def force(_admin, _request, rows):
            with transaction.atomic():
                rows.update(status="paid")

        payout, ours = Payout.objects.create(), admin.site.get_model_admin(Payout)
        bulk = {"action": "force", "_selected_action": payout.pk, "index": 0}
        with mock.patch.object(ours, "actions", [force]):
            page = self.client.post("/admin/backoffice/payout/", bulk, follow=True)
        self.assertEqual([message.level_tag for message in page.context["messages"]], ["error"])
        self.assertFalse(Payout.objects.filter(status="paid").exists())

    def test_a_transitions_own_permission_binds_buttons_and_actions(self):
        payout, url = Payout.objects.create(), "/admin/backoffice/payout/"
        press = f"{url}{payout.pk}/lifecycle/", {"step": "transition_pay"}
        bulk = url, {"action": "transition_pay", "_selected_action": payout.pk, "index": 0}
        self.log_in_with("change_payout")
        self.shows(self.client.get(f"{url}{payout.pk}/change/"), "You do not have permission")
        self.shows(self.client.post(*press, follow=True), "was refused")
        self.assertNotContains(self.client.post(*bulk, follow=True), "transition_pay")
        self.log_in_with("change_payout", "add_payout")
        self.shows(self.client.post(*press, follow=True), "Pay: done.")


class StateFields(Case):
    def test_a_protected_fsm_field_is_reloaded(self):
        self.weir.define_lifecycle(*Refund.declared_lifecycles())
        refund = Refund.objects.create()
        refund.apply_transition("pay")
        self.assertEqual(refund.status, "paid")
        with self.assertRaises(AttributeError):
            refund.status = "due"

    def test_save_as_new_starts_in_the_initial_state(self):
        self.advert.apply_transition("publish", lifecycle="sale")
        data = {"seller": self.seller.pk, "title": "copy", "_saveasnew": 1}
        self.client.post(f"/admin/backoffice/advert/{self.advert.pk}/change/", data)
        self.assertEqual(Advert.objects.get(title="copy").status, "draft")

    def test_the_add_page_offers_only_listed_states(self):
        page = self.client.post("/admin/backoffice/payout/add/", {"status": "paid"})
        self.shows(page, "paid is not one of")
        self.weir.define_lifecycle(*Refund.declared_lifecycles())
        form = self.client.get("/admin/backoffice/refund/add/").context["adminform"].form
        self.assertEqual(list(dict(form.fields["status"].choices)), ["due", "paid"])

    def test_a_row_is_not_created_past_a_permission_or_a_condition(self):
        self.weir.define_lifecycle(*Offer.declared_lifecycles())
        form, offers = modelform_factory(Offer, fields=["stage"]), Offer.objects
        for stage in ("sent", "seen", "taken"):
            with self.assertRaises(DirectStateWrite), transaction.atomic():
                offers.create(stage=stage)
            with self.assertRaises(DirectStateWrite), transaction.atomic():
                offers.bulk_create([Offer(stage=stage)])
            self.assertTrue(form({"stage": stage}).has_error("__all__", "direct_state_write"))
        form({"stage": "dropped"}).save()
        with Offer.importing():
            offers.create(stage="taken")
        self.assertCountEqual(offers.values_list("stage", flat=True), ["dropped", "taken"])

    def test_an_editable_state_fails_the_system_check(self):
        site = AdminSite("editable")
        site.register([Payout, Refund], list_display=["id", "status"], list_editable=["status"])
        self.addCleanup(site.unregister, [Payout, Refund])
        self.assertEqual([(e.id, e.obj) for e in check_lifecycles()], [("pgweir.E005", Payout)])

    def test_an_edited_state_is_a_form_error(self):
        form, payout = modelform_factory(Payout, fields=["status"]), Payout.objects.create()
        self.assertTrue(form({"status": "due"}, instance=payout).is_valid())
        edited = form({"status": "paid"}, instance=payout)
        self.assertTrue(edited.has_error("status", "direct_state_write"), edited.errors.as_json())
