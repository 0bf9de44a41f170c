from django.db import migrations, models


def _page(name: str, **options: object) -> migrations.CreateModel:
    shared = {"managed": False, "base_manager_name": "objects", "default_permissions": ("view",)}
    return migrations.CreateModel(
        name,
        [("id", models.TextField(primary_key=True, serialize=False))],
        options=shared | options,
    )


class Migration(migrations.Migration):
    dependencies = (("pgweir", "0001_initial"),)
    operations = (
        _page("Balance"),
        _page("Budget"),
        _page(
            "Job", permissions=(("retry_job", "Can retry job"), ("cancel_job", "Can cancel job"))
        ),
        _page(
            "FailedSchedule", permissions=(("retry_failedschedule", "Can retry failed schedule"),)
        ),
        _page("Quota"),
        _page("Limit", permissions=(("reset_limit", "Can reset limit"),)),
    )
