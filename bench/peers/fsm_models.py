from typing import Any

from django.db import models, transaction
from django_fsm import FSMField, transition

from bench.data import QUOTA


class User(models.Model):
    id: Any = models.IntegerField(primary_key=True)

    class Meta:
        app_label, db_table = "bench", "fsm_users"


class Listing(models.Model):
    id: Any = models.BigIntegerField(primary_key=True)
    user_id: Any = models.IntegerField()
    status: Any = FSMField()

    class Meta:
        app_label, db_table = "bench", "fsm_listings"

    @transition(field=status, source="closed", target="active")
    def reopen(self) -> None:
        User._default_manager.select_for_update().get(pk=self.user_id)
        if Listing._default_manager.filter(user_id=self.user_id, status="active").count() >= QUOTA:
            raise ValueError("over quota")

    @transition(field=status, source="active", target="closed")
    def close(self) -> None:
        pass


def apply(key: int, name: str) -> None:
    with transaction.atomic():
        listing = Listing._default_manager.select_for_update().get(pk=key)
        getattr(listing, name)()
        listing.save(update_fields=["status"])
