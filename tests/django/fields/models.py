from django.db import models
from django.db.models.functions import Lower
from django_fsm import ConcurrentTransitionMixin, FSMField, transition

from pgweir import Quota, State
from pgweir.contrib.django.models import LifecycleMixin, ModelDefinition, ModelTransition


class Stall(LifecycleMixin):
    weir_key = "stall"

    keeper = models.ForeignKey("auth.User", models.CASCADE, null=True, blank=True)
    town = models.CharField(max_length=20, db_column="town_name")
    area = models.GeneratedField(
        expression=Lower("town"), output_field=models.TextField(), db_persist=True
    )
    status = models.CharField(max_length=20, db_default="new")
    opened_at = models.DateTimeField(null=True, blank=True)

    lifecycles = (
        ModelDefinition(
            "stall",
            initial="new",
            insert_states=["new", "open"],
            states={
                "new": State(),
                "open": State(quotas=[Quota(1, ["area"])], stamps=["opened_at"]),
            },
            transitions={
                "open": ModelTransition(["new"], "open", conditions=[lambda stall: stall.town])
            },
        ),
    )


class Invoice(ConcurrentTransitionMixin, LifecycleMixin):
    """At step 1 of the way from django-fsm."""

    status = FSMField(default="due", protected=True)
    note = models.TextField(blank=True)

    lifecycles = (
        ModelDefinition(
            "invoice",
            initial="due",
            direct_writes="log",
            states={"due": State(), "paid": State(), "void": State()},
            transitions={"pay": ModelTransition(["due"], "paid")},
        ),
    )

    @transition(field=status, source="due", target="void")
    def void(self):
        pass
