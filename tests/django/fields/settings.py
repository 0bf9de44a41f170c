"""A project without any migrations, as under `pytest --no-migrations`, and with unusual fields."""

from market.settings import DATABASES, DEFAULT_AUTO_FIELD, SECRET_KEY  # noqa: F401

INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "pgweir.contrib.django",
    "fields",
]
MIGRATION_MODULES = dict.fromkeys(["auth", "contenttypes", "pgweir", "fields"])
