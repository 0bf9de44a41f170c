"""Listings under a plan's quota, and orders whose price waits in escrow until they arrive."""

from django.db import models

from pgweir import Column, Function, Parent, PlanValue, Quota, State, Transfer
from pgweir.contrib.django.models import LifecycleMixin, ModelDefinition, ModelTransition

BUYER, SELLER = Column("buyer", prefix="auth.user:"), Column("seller", prefix="auth.user:")
ESCROW = Column("id", prefix="escrow:")
# The first migration makes these SQL functions.
TOTAL, IN_ESCROW, FEE = Function("order_total"), Function("in_escrow"), Function("order_fee")


def is_seller(row, user):
    return user == row.seller or user.is_staff


def is_buyer(row, user):
    return user == row.buyer or user.is_staff


def has_lines(order):
    return order.lines.exists()


class Listing(LifecycleMixin):
    seller = models.ForeignKey("auth.User", models.PROTECT)
    title = models.CharField(max_length=100)
    price = models.PositiveIntegerField()
    status = models.CharField(
        max_length=20, default="draft", choices={"draft": "Draft", "live": "On sale"}
    )
    published_at = models.DateTimeField(null=True, blank=True)

    lifecycles = (
        ModelDefinition(
            "listing",
            initial="draft",
            states={
                "draft": State(),
                "live": State(
                    quotas=[Quota(PlanValue("live_listings", SELLER), ["seller"])],
                    stamps=["published_at"],
                ),
            },
            transitions={
                "publish": ModelTransition(["draft"], "live", permission=is_seller),
                "withdraw": ModelTransition(["live"], "draft", permission=is_seller),
            },
        ),
    )

    def __str__(self):
        return self.title


class Order(LifecycleMixin):
    class Status(models.TextChoices):
        CART = "cart", "In the cart"
        PAID = "paid"
        SHIPPED = "shipped"
        RECEIVED = "received"
        CANCELLED = "cancelled"

    buyer = models.ForeignKey("auth.User", models.PROTECT, related_name="purchases")
    seller = models.ForeignKey("auth.User", models.PROTECT, related_name="sales")
    note = models.CharField(max_length=200, blank=True)
    tracking_number = models.CharField(max_length=40, blank=True)
    status = models.CharField(max_length=20, default=Status.CART, choices=Status)

    lifecycles = (
        ModelDefinition(
            "order",
            initial="cart",
            states={name: State() for name in Status.values},
            transitions={
                "pay": ModelTransition(
                    ["cart"],
                    "paid",
                    permission=is_buyer,
                    conditions=[has_lines],
                    transfers=[Transfer(BUYER, ESCROW, TOTAL)],
                ),
                "ship": ModelTransition(
                    ["paid"],
                    "shipped",
                    permission=is_seller,
                    requires_children={"line": ["packed"]},
                ),
                "receive": ModelTransition(
                    ["shipped"],
                    "received",
                    permission=is_buyer,
                    transfers=[Transfer(ESCROW, SELLER, IN_ESCROW), Transfer(SELLER, "fees", FEE)],
                ),
                "cancel": ModelTransition(
                    ["cart", "paid"],
                    "cancelled",
                    permission=is_seller,
                    transfers=[Transfer(ESCROW, BUYER, IN_ESCROW)],
                ),
            },
        ),
    )

    def __str__(self):
        return f"Order {self.pk}"


class Line(LifecycleMixin):
    order = models.ForeignKey(Order, models.CASCADE, related_name="lines")
    listing = models.ForeignKey(Listing, models.PROTECT)
    price = models.PositiveIntegerField()
    status = models.CharField(max_length=20, default="wanted")

    lifecycles = (
        ModelDefinition(
            "line",
            initial="wanted",
            parent=Parent("order", "order", insert_while=["cart"]),
            states={"wanted": State(), "packed": State()},
            transitions={
                "pack": ModelTransition(
                    ["wanted"], "packed", permission=is_seller, requires_parent=["paid"]
                ),
                "unpack": ModelTransition(
                    ["packed"], "wanted", permission=is_seller, requires_parent=["paid"]
                ),
            },
        ),
    )

    def __str__(self):
        return str(self.listing)

    @property
    def seller(self):
        return self.order.seller
