from django.db.models import Q
from rest_framework import mixins, serializers, viewsets

from bazaar.models import Line, Listing, Order
from pgweir.contrib.rest_framework.mixins import TransitionsMixin


class ListingSerializer(serializers.ModelSerializer):
    seller = serializers.HiddenField(default=serializers.CurrentUserDefault())

    class Meta:
        model = Listing
        fields = ("id", "seller", "title", "price", "status")


class OrderSerializer(serializers.ModelSerializer):
    buyer = serializers.HiddenField(default=serializers.CurrentUserDefault())

    class Meta:
        model = Order
        fields = ("id", "buyer", "seller", "status")


class LineSerializer(serializers.ModelSerializer):
    class Meta:
        model = Line
        fields = ("id", "order", "listing", "price", "status")
        read_only_fields = ("price",)

    def validate(self, line):
        order, listing = line["order"], line["listing"]
        if order.buyer != self.context["request"].user:
            raise serializers.ValidationError("This is not your order.")
        if (listing.seller, listing.status) != (order.seller, "live"):
            raise serializers.ValidationError("This seller does not offer that.")
        return line | {"price": listing.price}


class Rows(TransitionsMixin, mixins.CreateModelMixin, viewsets.ReadOnlyModelViewSet):
    """Rows are made and read. Only transitions change them."""


class Listings(Rows):
    serializer_class = ListingSerializer

    def get_queryset(self):
        return Listing.objects.filter(Q(status="live") | Q(seller=self.request.user))


class Orders(Rows):
    serializer_class = OrderSerializer

    def get_queryset(self):
        return Order.objects.filter(Q(buyer=self.request.user) | Q(seller=self.request.user))


class Lines(Rows):
    serializer_class = LineSerializer

    def get_queryset(self):
        user = self.request.user
        return Line.objects.filter(Q(order__buyer=user) | Q(order__seller=user))
