"""The app for INSTALLED_APPS."""

from django.apps import AppConfig
from django.core import checks
from django.db.backends.signals import connection_created
from django.db.models.signals import post_migrate, pre_migrate

import pgweir.calls.keys
from pgweir.compat.django import add_to_every_autodetector
from pgweir.contrib.django import autodetector, keys
from pgweir.contrib.django.checks import check_databases, check_lifecycles
from pgweir.contrib.django.enforcement import define_the_rest
from pgweir.contrib.django.migrated import reload_files
from pgweir.contrib.django.permissions import create_freeze_permissions
from pgweir.contrib.django.sources import expects_test_database, follow_test_database
from pgweir.db.sources import DefaultSource


class PgweirConfig(AppConfig):
    """Brings pgweir's migrations, system checks and commands."""

    name = "pgweir.contrib.django"
    label = "pgweir"
    verbose_name = "pgweir"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        add_to_every_autodetector(autodetector.add_changes)
        checks.register(check_lifecycles, checks.Tags.models)
        checks.register(check_databases, checks.Tags.database)
        pre_migrate.connect(reload_files, self)
        pre_migrate.connect(keys.before_migrating, self)
        post_migrate.connect(define_the_rest, self)
        post_migrate.connect(keys.after_migrating, self)
        post_migrate.connect(create_freeze_permissions)
        connection_created.connect(follow_test_database)
        pgweir.calls.keys.find_prefix = keys.prefix_of
        DefaultSource.needs_stand_in = expects_test_database
