from django.contrib import admin
from django.urls import path

from pgweir.contrib.django.admin import LifecycleAdmin
from shop.models import Listing

admin.site.register(
    Listing, LifecycleAdmin, list_display=["title", "seller", "status"], list_editable=["seller"]
)
urlpatterns = [path("admin/", admin.site.urls)]
