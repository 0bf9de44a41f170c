"""Jobs whose queue is in DATABASES."""

from typing import Any

from django.db import DEFAULT_DB_ALIAS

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
