from django.db import models

from pgweir import Column, Cost, Quota, State, Transition
from pgweir.contrib.django.models import (
    LifecycleMixin,
    LifecycleQuerySet,
    ModelDefinition,
    ModelTransition,
)


def has_title(advert):
    return advert.title


class Advert(LifecycleMixin):
    seller = models.ForeignKey("auth.User", models.CASCADE)
    title = models.CharField(max_length=50, blank=True)
    tags = models.JSONField(default=list, blank=True)
    status = models.CharField(max_length=20, default="draft")
    shown_at = models.DateTimeField(null=True, blank=True)
    updated_at = models.DateTimeField(auto_now=True)

    objects = LifecycleQuerySet.as_manager()
    lifecycles = (
        ModelDefinition(
            "advert",
            column="status",
            initial="draft",
            insert_states=["draft", "live"],
            states={
                "draft": State(),
                "live": State(
                    quotas=[Quota(2, ["seller"])],
                    stamps=["shown_at"],
                    ttl="30 days",
                    expires_via="end",
                ),
                "featured": State(),
                "ended": State(),
            },
            transitions={
                "show": ModelTransition(["draft"], "live", conditions=[has_title]),
                "feature": Transition(["live"], "featured", costs=Cost(5, Column("seller"))),
                "end": ModelTransition(
                    ["live"], "ended", run_by="any", permission="market.change_advert"
                ),
            },
        ),
    )


class CarAdvert(Advert):
    doors = models.IntegerField(default=4)


class Note(LifecycleMixin):
    text = models.TextField()
