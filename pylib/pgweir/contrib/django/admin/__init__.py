"""pgweir in Django's admin: lifecycles on your own models, and pages for operators."""

from django.apps import apps
from django.contrib import admin

from pgweir.contrib.django.admin.console import register_operator_pages
from pgweir.contrib.django.admin.inlines import LifecycleInlineMixin
from pgweir.contrib.django.admin.lifecycles import LifecycleAdmin

__all__ = ["LifecycleAdmin", "LifecycleInlineMixin", "register_operator_pages"]

if apps.is_installed("pgweir.contrib.django") and apps.is_installed("django.contrib.admin"):
    register_operator_pages(admin.site)
