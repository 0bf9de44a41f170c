"""A project with the app installed. SHOP_DSN names its database."""

import django
from shop.settings import DATABASES, DEFAULT_AUTO_FIELD, SECRET_KEY  # noqa: F401

INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "pgweir.contrib.django",
    "mailer",
]
TASKS = {
    "default": {"BACKEND": "pgweir.contrib.django.tasks.WeirBackend", "QUEUES": []},
    "patient": {
        "BACKEND": "pgweir.contrib.django.tasks.WeirBackend",
        "OPTIONS": {"max_attempts": 2},
    },
    "reference": {
        "BACKEND": ("django.tasks" if django.VERSION >= (6,) else "django_tasks")
        + ".backends.immediate.ImmediateBackend"
    },
}
