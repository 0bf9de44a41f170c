from django.db import migrations, models

from pgweir import Definition, Quota, Rate, State, Transition
from pgweir.contrib.django.operations import DefineLifecycle, DetachLifecycle, InstallWeir

LISTING = Definition(
    "listing",
    table="shop_listing",
    initial="draft",
    states={
        "draft": State(),
        "active": State(quotas=[Quota(1, ["seller"])], stamps=["published_at"]),
        "closed": State(),
    },
    transitions={
        "publish": Transition(["draft"], "active"),
        "bump": Transition(["active"], "active", rate_limits=[Rate(1, "1 hour", "actor")]),
        "close": Transition(["active"], "closed", requires_reason=True),
        "expire": Transition(["active"], "closed", run_by="system"),
    },
)


class Migration(migrations.Migration):
    operations = (
        migrations.CreateModel(
            "Listing",
            [
                ("id", models.BigAutoField(primary_key=True)),
                ("title", models.CharField(max_length=100)),
                ("seller", models.IntegerField(default=1)),
                ("status", models.CharField(max_length=10, default="draft")),
                ("published_at", models.DateTimeField(null=True, blank=True)),
            ],
        ),
        InstallWeir(),
        DefineLifecycle(LISTING),
        DetachLifecycle(LISTING),
        migrations.AlterField(
            "Listing", "status", models.CharField(max_length=20, default="draft")
        ),
        DefineLifecycle(LISTING),
    )
