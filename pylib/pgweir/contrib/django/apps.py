"""The app for INSTALLED_APPS."""

from django.apps import AppConfig
from django.core import checks
from django.db.backends.signals import connection_created

from pgweir.contrib.django import autodetector
from pgweir.contrib.django.checks import check_lifecycles
from pgweir.contrib.django.sources import follow_test_database


class PgweirConfig(AppConfig):
    """Brings pgweir's migrations, system checks and commands."""

    name = "pgweir.contrib.django"
    label = "pgweir"
    verbose_name = "pgweir"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        autodetector.install()
        checks.register(check_lifecycles, checks.Tags.models)
        connection_created.connect(follow_test_database)
