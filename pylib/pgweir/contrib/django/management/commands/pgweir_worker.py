import os
import sys
from typing import Any

from django.db import connections

from pgweir.cli.commands import worker
from pgweir.contrib.django.management.base import ClickCommand


class Command(ClickCommand):
    command = worker.command
    help = "Run the jobs that the installed apps declare in their jobs.py."

    def run(self, given: list[str], options: dict[str, Any]) -> None:
        # The children are new interpreters, which would not find what manage.py put on the path.
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
        connections.close_all()
        self.command.main(["pgweir.contrib.django.worker:jobs", *given], standalone_mode=False)
