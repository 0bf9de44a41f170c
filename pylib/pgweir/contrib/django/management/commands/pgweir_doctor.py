from typing import Any

from pgweir import HealthFinding, Weir
from pgweir.cli.commands import doctor
from pgweir.contrib.django.enforcement import problems_in
from pgweir.contrib.django.management.base import DatabaseCommand


class Command(DatabaseCommand):
    command = doctor.command
    help = command.help or ""

    def call(self, weir: Weir, alias: str, **arguments: Any) -> None:
        found = [HealthFinding("models", "problem", text) for _, text in problems_in(alias)]
        doctor.report(weir, **arguments, more=found)
