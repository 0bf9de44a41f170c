from pgweir.cli.commands import doctor
from pgweir.contrib.django.management.base import DatabaseCommand


class Command(DatabaseCommand):
    command = doctor.command
    help = command.help or ""
