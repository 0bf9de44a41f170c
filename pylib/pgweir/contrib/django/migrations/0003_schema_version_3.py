from typing import Any

from django.db import migrations, models

from pgweir.contrib.django.operations import InstallWeir

_OF_PAGES = {"managed": False, "base_manager_name": "objects", "default_permissions": ("view",)}
_CREDIT = ("add_credit", "Can add credit"), ("refund_credit", "Can refund credit")
_JOBS = (
    ("retry_job", "Can retry job"),
    ("cancel_job", "Can cancel job"),
    ("pause_job", "Can pause queues and schedules"),
)


def _page(name: str, **options: object) -> migrations.CreateModel:
    fields: list[Any] = [("id", models.TextField(primary_key=True, serialize=False))]
    return migrations.CreateModel(name, fields, options=_OF_PAGES | options)


class Migration(migrations.Migration):
    dependencies = (("pgweir", "0002_operator_pages"),)
    operations = (
        InstallWeir(),
        _page("Overview", verbose_name_plural="overview"),
        _page("Plan", verbose_name_plural="plans and books"),
        _page("Lifecycle"),
        migrations.AlterModelOptions(
            "Balance", _OF_PAGES | {"verbose_name_plural": "customers", "permissions": _CREDIT}
        ),
        migrations.AlterModelOptions("Job", _OF_PAGES | {"permissions": _JOBS}),
    )
