"""What a worker was started with. The supervisor hands it to each child."""

import logging
import sys
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

from pgweir.errors import InvalidArgument
from pgweir.jobs.registry import Jobs

SAFE_SHARE_OF_TTL = 0.9
"""A job is killed once this much of a claim or lease has passed without a renewal."""


@dataclass(frozen=True)
class Settings:
    """`target` is "module:attribute", or a module that has `jobs`. Times are in seconds."""

    target: str
    dsn: str | None = field(default=None, repr=False)
    prepare: bool | None = None
    queues: list[str] | None = None
    processes: int = 1
    concurrency: int = 50
    batch_size: int = 50
    timeout: float = 300
    lease: float = 30
    poll: float = 0.1
    shutdown_timeout: float = 20
    max_jobs: int | None = None
    max_memory: int | None = None
    health: str | None = None
    sweep: bool = True
    until_empty: bool = False
    log_level: str = "INFO"

    def load_jobs(self) -> Jobs:
        """Imports the application's jobs. Logging that it sets up on import is left as it is."""
        module_name, _, attribute = self.target.partition(":")
        sys.path.insert(0, str(Path.cwd()))
        try:
            jobs = getattr(import_module(module_name), attribute or "jobs", None)
        except (ModuleNotFoundError, ValueError, TypeError) as error:
            raise InvalidArgument(f"cannot import {module_name!r}: {error}") from error
        if not isinstance(jobs, Jobs) or not jobs.registered:
            raise InvalidArgument(f"{self.target} is not a pgweir.Jobs with jobs registered")

        jobs.configure(self.dsn, **({} if self.prepare is None else {"prepare": self.prepare}))
        logging.basicConfig(level=self.log_level, format="%(asctime)s %(levelname)s %(message)s")
        return jobs
