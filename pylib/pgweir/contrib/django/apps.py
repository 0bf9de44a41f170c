"""The app for INSTALLED_APPS."""

from django.apps import AppConfig

from pgweir.contrib.django import autodetector


class PgweirConfig(AppConfig):
    """Brings pgweir's migrations, system checks and commands."""

    name = "pgweir.contrib.django"
    label = "pgweir"
    verbose_name = "pgweir"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        autodetector.install()
