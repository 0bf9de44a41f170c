"""Run by Django's own test runner."""

from unittest import mock

from django.contrib.auth.models import User
from rest_framework.response import Response
from rest_framework.test import APIRequestFactory, APITestCase, force_authenticate
from rest_framework.throttling import AnonRateThrottle
from rest_framework.views import APIView

from bazaar.models import Line, Listing, Order
from pgweir import TransitionDenied
from pgweir.contrib.django import get_weir
from pgweir.contrib.rest_framework.throttling import RateThrottle


class Api(APITestCase):
    def setUp(self):
        self.ann, self.bob = (User.objects.create(username=name) for name in ("ann", "bob"))
        self.order = Order.objects.create(buyer=self.bob, seller=self.ann)
        listing = Listing.objects.create(seller=self.ann, title="Bike", price=40)
        Line.objects.create(order=self.order, listing=listing, price=40)
        self.url = f"/api/orders/{self.order.pk}/transitions/"
        self.client.force_authenticate(self.bob)

    def answer(self, response):
        return response.status_code, response.json().get("code")

    def test_a_refusal_is_a_problem_that_names_no_key_or_figure(self):
        response = self.client.post(self.url + "pay/")
        self.assertEqual(response["Content-Type"], "application/problem+json")
        self.assertEqual(
            response.json(),
            {
                "title": "Payment Required",
                "status": 402,
                "code": "insufficient_credits",
                "detail": "There is not enough credit for this request.",
            },
        )

    def test_a_refusal_through_a_serializer_is_no_server_error(self):
        self.client.force_authenticate(self.ann)
        made = self.client.post("/api/listings/", {"title": "x", "price": 1, "status": "live"})
        self.assertEqual(self.answer(made), (409, "direct_state_write"))
        self.assertEqual(self.client.post("/api/listings/", {}).status_code, 400)

    def test_transitions_are_listed_and_a_repeat_pays_once(self):
        get_weir().credits(self.bob).add(100)
        listed = self.client.get(self.url).json()
        options = {option["name"]: option["denials"] for option in listed["transitions"]}
        self.assertEqual(options, {"cancel": ["permission_denied"], "pay": []})
        stale = self.client.post(self.url + "pay/", {"expected_version": listed["version"] + 1})
        self.assertEqual(self.answer(stale), (409, "stale_version"))
        for _ in range(2):
            paid = self.client.post(self.url + "pay/", headers={"Idempotency-Key": "k"})
            self.assertEqual(paid.json()["status"], "paid")
        self.assertEqual(get_weir().credits(self.bob).balance(), 60)

    def test_a_payment_that_anyone_could_make_is_not_offered(self):
        pay = Order.lifecycle_definition("default", None)["transitions"]["pay"]
        with mock.patch.dict(pay, guarded_by_client=False):
            self.assertEqual(self.client.post(self.url + "pay/").status_code, 404)

    def test_bad_requests_and_strangers_move_nothing(self):
        long_key = {"Idempotency-Key": "k" * 251}
        self.assertEqual(
            self.answer(self.client.post(self.url + "cancel/")), (403, "permission_denied")
        )
        self.assertEqual(self.client.post(self.url + "steal/").status_code, 404)
        self.assertEqual(self.client.post(self.url + "pay/", {"reason": "\0"}).status_code, 400)
        self.assertEqual(self.client.post(self.url + "pay/", headers=long_key).status_code, 400)
        self.client.force_authenticate(User.objects.create(username="eve"))
        self.assertEqual(self.client.post(self.url + "pay/").status_code, 404)
        self.assertEqual(Order.objects.get().status, "cart")

    def test_a_denial_has_the_same_details_from_python_as_from_sql(self):
        keys = []
        for user in (self.ann, self.bob):
            with self.assertRaises(TransitionDenied) as caught:
                self.order.apply_transition("pay", user=user)
            keys.append((caught.exception.codes, set(caught.exception.details)))
        self.assertEqual(keys[0], (["permission_denied"], keys[1][1]))

    def statuses(self, throttle, *callers):
        class View(APIView):
            permission_classes, throttle_classes = (), (throttle,)

            def get(self, request):
                return Response()

        for caller in callers:
            address = {"HTTP_X_FORWARDED_FOR": caller} if isinstance(caller, str) else {}
            request = APIRequestFactory().get("/", **address)
            force_authenticate(request, None if address else caller)
            response = View.as_view()(request)
            yield response.status_code, int(response.get("Retry-After", 0)) > 3000

    def test_the_throttle_counts_each_user_and_each_address(self):
        throttle = type("Hourly", (RateThrottle,), {"rate": "1/hour"})
        seen = self.statuses(throttle, self.ann, self.bob, self.ann, "1" * 300, "1" * 300)
        self.assertEqual([*seen], [(200, False)] * 2 + [(429, True), (200, False), (429, True)])

    def test_the_throttle_can_count_as_one_of_drfs_does(self):
        throttle = type("Strangers", (AnonRateThrottle, RateThrottle), {"rate": "1/hour"})
        seen = self.statuses(throttle, self.ann, self.ann, "a", "a")
        self.assertEqual([status for status, _ in seen], [200, 200, 200, 429])
