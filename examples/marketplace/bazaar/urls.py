from django.contrib import admin
from django.urls import include, path
from rest_framework.routers import SimpleRouter

from bazaar import api

router = SimpleRouter()
router.register("listings", api.Listings, "listing")
router.register("orders", api.Orders, "order")
router.register("lines", api.Lines, "line")
urlpatterns = [path("admin/", admin.site.urls), path("api/", include(router.urls))]
