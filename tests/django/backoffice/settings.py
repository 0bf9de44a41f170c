"""The shop's settings, for a project that has pgweir's app and exercises the admin."""

from shop.settings import *  # noqa: F403
from shop.settings import INSTALLED_APPS, MIDDLEWARE

ROOT_URLCONF = "backoffice.urls"
INSTALLED_APPS = [
    *(app for app in INSTALLED_APPS if app.startswith("django.")),
    "pgweir.contrib.django",
    "backoffice",
]
MIDDLEWARE = [*MIDDLEWARE, "django.middleware.csrf.CsrfViewMiddleware"]
TIME_ZONE = "UTC"
