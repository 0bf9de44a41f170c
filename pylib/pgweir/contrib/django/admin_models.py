"""A model for each operators' page, to give it permissions and a place in the admin's index."""

from django.db import models


class _NoRows(models.Manager["_Page"]):
    def get_queryset(self) -> "models.QuerySet[_Page]":
        return super().get_queryset().none()


class _Page(models.Model):
    """It has no table. Its manager is empty, so that `dumpdata` and its like pass it by."""

    id: "models.TextField[str, str]" = models.TextField(primary_key=True)
    objects = _NoRows()

    class Meta:
        abstract = True
        app_label = "pgweir"
        managed = False
        base_manager_name = "objects"
        default_permissions = ("view",)


class Overview(_Page):
    class Meta(_Page.Meta):
        verbose_name_plural = "overview"


class Balance(_Page):
    class Meta(_Page.Meta):
        verbose_name_plural = "customers"
        permissions = (("add_credit", "Can add credit"), ("refund_credit", "Can refund credit"))


class Plan(_Page):
    class Meta(_Page.Meta):
        verbose_name_plural = "plans and books"


class Lifecycle(_Page):
    pass


class Budget(_Page):
    pass


class Job(_Page):
    class Meta(_Page.Meta):
        permissions = (
            ("retry_job", "Can retry job"),
            ("cancel_job", "Can cancel job"),
            ("pause_job", "Can pause queues and schedules"),
        )


class FailedSchedule(_Page):
    class Meta(_Page.Meta):
        permissions = (("retry_failedschedule", "Can retry failed schedule"),)


class Quota(_Page):
    pass


class Limit(_Page):
    class Meta(_Page.Meta):
        permissions = (("reset_limit", "Can reset limit"),)
