"""Django's Tasks: its own from 6.0 on, and before that the django-tasks backport."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

_IS_BUILT_IN = find_spec("django.tasks") is not None
PACKAGE = "django.tasks" if _IS_BUILT_IN else "django_tasks"

framework: Any = import_module(PACKAGE)
base: Any = import_module(f"{PACKAGE}.base")
exceptions: Any = import_module(f"{PACKAGE}.exceptions")
signals: Any = import_module(f"{PACKAGE}.signals")
BaseTaskBackend: Any = import_module(f"{PACKAGE}.backends.base").BaseTaskBackend
normalize_json: Any = import_module(
    "django.utils.json" if _IS_BUILT_IN else "django_tasks.utils"
).normalize_json


def update(result: Any, **fields: object) -> None:
    """Changes a TaskResult, which is frozen and hides its return value, as Django's backends do."""
    for name, value in fields.items():
        object.__setattr__(result, "_return_value" if name == "return_value" else name, value)
