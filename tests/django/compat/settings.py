"""A project without pgweir's app, for checking what pgweir.compat needs of Django."""

from shop.settings import DATABASES, DEFAULT_AUTO_FIELD, SECRET_KEY  # noqa: F401

INSTALLED_APPS = ["compat"]
