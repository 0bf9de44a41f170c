import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models

import pgweir.contrib.django.operations


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("bazaar", "0001_functions"),
        ("pgweir", "0003_schema_version_3"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="Listing",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("title", models.CharField(max_length=100)),
                ("price", models.PositiveIntegerField()),
                (
                    "status",
                    models.CharField(
                        choices=[("draft", "Draft"), ("live", "On sale")],
                        default="draft",
                        max_length=20,
                    ),
                ),
                ("published_at", models.DateTimeField(blank=True, null=True)),
                (
                    "seller",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, to=settings.AUTH_USER_MODEL
                    ),
                ),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="Order",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("note", models.CharField(blank=True, max_length=200)),
                ("tracking_number", models.CharField(blank=True, max_length=40)),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("cart", "In the cart"),
                            ("paid", "Paid"),
                            ("shipped", "Shipped"),
                            ("received", "Received"),
                            ("cancelled", "Cancelled"),
                        ],
                        default="cart",
                        max_length=20,
                    ),
                ),
                (
                    "buyer",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="purchases",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
                (
                    "seller",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="sales",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="Line",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("price", models.PositiveIntegerField()),
                ("status", models.CharField(default="wanted", max_length=20)),
                (
                    "listing",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, to="bazaar.listing"
                    ),
                ),
                (
                    "order",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="lines",
                        to="bazaar.order",
                    ),
                ),
            ],
            options={
                "abstract": False,
            },
        ),
        pgweir.contrib.django.operations.DefineLifecycle(
            definition={
                "column": "status",
                "initial": "draft",
                "key": "id",
                "name": "listing",
                "states": {
                    "draft": {},
                    "live": {
                        "quotas": [
                            {
                                "max": {
                                    "owner": {"column": "seller_id", "prefix": "auth.user:"},
                                    "plan": "live_listings",
                                },
                                "scope": ["seller_id"],
                            }
                        ],
                        "stamps": ["published_at"],
                    },
                },
                "table": '"bazaar_listing"',
                "transitions": {
                    "publish": {"from": ["draft"], "guarded_by_client": True, "to": "live"},
                    "withdraw": {"from": ["live"], "guarded_by_client": True, "to": "draft"},
                },
            },
            model="bazaar.listing",
            new_table=True,
        ),
        pgweir.contrib.django.operations.DefineLifecycle(
            definition={
                "column": "status",
                "initial": "cart",
                "key": "id",
                "name": "order",
                "states": {"cancelled": {}, "cart": {}, "paid": {}, "received": {}, "shipped": {}},
                "table": '"bazaar_order"',
                "transitions": {
                    "cancel": {
                        "from": ["cart", "paid"],
                        "guarded_by_client": True,
                        "to": "cancelled",
                        "transfers": [
                            {
                                "amount": {"function": "in_escrow"},
                                "from": {"column": "id", "prefix": "escrow:"},
                                "to": {"column": "buyer_id", "prefix": "auth.user:"},
                            }
                        ],
                    },
                    "pay": {
                        "from": ["cart"],
                        "guarded_by_client": True,
                        "to": "paid",
                        "transfers": [
                            {
                                "amount": {"function": "order_total"},
                                "from": {"column": "buyer_id", "prefix": "auth.user:"},
                                "to": {"column": "id", "prefix": "escrow:"},
                            }
                        ],
                    },
                    "receive": {
                        "from": ["shipped"],
                        "guarded_by_client": True,
                        "to": "received",
                        "transfers": [
                            {
                                "amount": {"function": "in_escrow"},
                                "from": {"column": "id", "prefix": "escrow:"},
                                "to": {"column": "seller_id", "prefix": "auth.user:"},
                            },
                            {
                                "amount": {"function": "order_fee"},
                                "from": {"column": "seller_id", "prefix": "auth.user:"},
                                "to": "fees",
                            },
                        ],
                    },
                    "ship": {
                        "from": ["paid"],
                        "guarded_by_client": True,
                        "requires_children": {"line": ["packed"]},
                        "to": "shipped",
                    },
                },
            },
            model="bazaar.order",
            new_table=True,
        ),
        pgweir.contrib.django.operations.DefineLifecycle(
            definition={
                "column": "status",
                "initial": "wanted",
                "key": "id",
                "name": "line",
                "parent": {"column": "order_id", "insert_while": ["cart"], "lifecycle": "order"},
                "states": {"packed": {}, "wanted": {}},
                "table": '"bazaar_line"',
                "transitions": {
                    "pack": {
                        "from": ["wanted"],
                        "guarded_by_client": True,
                        "requires_parent": ["paid"],
                        "to": "packed",
                    },
                    "unpack": {
                        "from": ["packed"],
                        "guarded_by_client": True,
                        "requires_parent": ["paid"],
                        "to": "wanted",
                    },
                },
            },
            model="bazaar.line",
            new_table=True,
        ),
    ]
