"""Jobs whose queue is in DATABASES."""

from typing import Any

from django.conf import settings
from django.db import DEFAULT_DB_ALIAS
from django.utils.module_loading import autodiscover_modules, import_string

from pgweir.contrib.django.connection import AsyncDjangoWeir, DjangoWeir
from pgweir.db.sources import Database
from pgweir.jobs.registry import Jobs


class DjangoJobs(Jobs):
    """`Jobs` on a database in DATABASES, where `enqueue` joins the open `atomic()`."""

    def __init__(self, alias: str = DEFAULT_DB_ALIAS, **options: Any) -> None:
        self._alias = alias
        super().__init__(**options)

    def configure(self, dsn: Database | None = None, **options: Any) -> None:
        """Changes the clients' options. A DSN takes the place of DATABASES."""
        super().configure(dsn, **options)
        if self._dsn is None:
            self.weir = DjangoWeir(self._alias, **self._options)
            self.async_weir = AsyncDjangoWeir(self._alias, **self._options)


jobs = DjangoJobs()
"""The project's jobs, which `manage.py pgweir_worker` runs."""


def project_jobs() -> Jobs:
    """`jobs`, or what the setting PGWEIR_JOBS names."""
    found: Jobs = import_string(getattr(settings, "PGWEIR_JOBS", f"{__name__}.jobs"))
    return found


def discover_jobs() -> Jobs:
    """The same, with every app's jobs.py imported, and the backends in TASKS made."""
    autodiscover_modules("jobs")
    if getattr(settings, "TASKS", None):
        from pgweir.compat.django_tasks import framework

        framework.task_backends.all()
    return project_jobs()
