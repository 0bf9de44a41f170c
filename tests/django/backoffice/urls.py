from django.contrib import admin
from django.urls import path

from backoffice.models import Advert, Payout, Refund, Seller
from pgweir.contrib.django.admin import LifecycleAdmin, LifecycleInlineMixin


class Adverts(admin.TabularInline):
    model = Advert


class LockedAdverts(LifecycleInlineMixin, Adverts):
    pass


admin.site.register([Advert, Payout, Refund], LifecycleAdmin, save_as=True)
admin.site.register(Seller, LifecycleAdmin, inlines=[Adverts])
plain = admin.AdminSite("plain")
plain.register(Seller, inlines=[LockedAdverts])
urlpatterns = [path("admin/", admin.site.urls), path("plain/", plain.urls)]
