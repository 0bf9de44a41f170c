from django.contrib import admin

from bazaar.models import Line, Listing, Order
from pgweir.contrib.django.admin import LifecycleAdmin


class Lines(admin.TabularInline):
    model = Line
    extra = 0


admin.site.register(Order, LifecycleAdmin, inlines=[Lines], list_filter=["status"])
admin.site.register(Line, LifecycleAdmin, list_display=["__str__", "order", "status"])
admin.site.register(Listing, LifecycleAdmin, list_display=["title", "seller", "status"])
