"""A project with the app installed. SHOP_DSN names its database."""

from shop.settings import DATABASES, DEFAULT_AUTO_FIELD, SECRET_KEY  # noqa: F401

INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "pgweir.contrib.django",
    "mailer",
]
