from django.db import models
from django_fsm import FSMField

from pgweir import State
from pgweir.contrib.django.models import LifecycleMixin, ModelDefinition, ModelTransition


class Seller(models.Model):
    name = models.CharField(max_length=100)


class Advert(LifecycleMixin):
    seller = models.ForeignKey(Seller, models.CASCADE)
    title = models.CharField(max_length=100)
    status = models.CharField(max_length=20, default="draft")
    review = models.CharField(max_length=20, default="unseen")

    def __str__(self):
        return self.title


class Payout(LifecycleMixin):
    status = models.CharField(max_length=20, default="due")
    lifecycles = (
        ModelDefinition(
            "payout",
            column="status",
            initial="due",
            states={"due": State(), "paid": State(terminal=True)},
            transitions={
                "pay": ModelTransition(["due"], "paid", permission="backoffice.add_payout")
            },
        ),
    )


class Refund(LifecycleMixin):
    """Halfway through a move from django-fsm."""

    status = FSMField(default="due", protected=True)
    lifecycles = (
        ModelDefinition(
            "refund",
            column="status",
            initial="due",
            direct_writes="log",
            insert_states=["due", "paid"],
            states={"due": State(), "paid": State(terminal=True)},
            transitions={"pay": ModelTransition(["due"], "paid")},
        ),
    )


class Offer(LifecycleMixin):
    stage = models.CharField(max_length=9, default="new")

    lifecycles = (
        ModelDefinition(
            "offer",
            column="stage",
            initial="new",
            states={name: State() for name in ("new", "sent", "seen", "taken", "dropped")},
            transitions={
                "send": ModelTransition(["new"], "sent", conditions=[lambda offer: False]),
                "see": ModelTransition(["sent"], "seen"),
                "take": ModelTransition("*", "taken", permission="backoffice.change_offer"),
                "drop": ModelTransition("*", "dropped"),
            },
        ),
    )


SALE = {
    "name": "sale",
    "column": "status",
    "initial": "draft",
    "states": {
        "draft": {},
        "active": {"quotas": [{"max": 1, "scope": ["seller_id"]}]},
        "closed": {"terminal": True},
    },
    "transitions": {
        "publish": {"from": ["draft"], "to": "active"},
        "close": {"from": ["draft", "active"], "to": "closed", "requires_reason": True},
    },
}
REVIEW = {
    "name": "review",
    "column": "review",
    "initial": "unseen",
    "states": {"unseen": {"ttl": "7 days", "expires_via": "pass"}, "passed": {"terminal": True}},
    "transitions": {"pass": {"from": ["unseen"], "to": "passed", "run_by": "any"}},
}
DEFINITIONS = [{**each, "table": "backoffice_advert", "key": "id"} for each in (SALE, REVIEW)]
