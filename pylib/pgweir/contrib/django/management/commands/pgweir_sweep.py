from pgweir.cli.commands import sweep
from pgweir.contrib.django.management.base import DatabaseCommand


class Command(DatabaseCommand):
    command = sweep.command
    help = command.help or ""
