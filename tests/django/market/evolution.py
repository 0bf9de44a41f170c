"""Run on a copy of the project: edits its models, and migrates each edit forwards and back."""

import subprocess
import sys
from pathlib import Path

import django
from django.core.management import call_command
from django.db import connection

MODELS = Path("market/models.py")
LONG = "longer_than_the_column_was_before"
EDITS = [
    {"Quota(2": "Quota(3"},
    {'"live"': '"shown"', "quotas=": 'renamed_from="live", quotas='},
    {"max_length=20": "max_length=30"},
    {"    status =": "    phase =", '"status"': '"phase"', "shown_at": "seen_at"},
    {
        "max_length=30": "max_length=40",
        '"shown"': f'"{LONG}"',
        'renamed_from="live"': 'renamed_from="shown"',
    },
    {"    objects =": '    class Meta:\n        db_table = "Small Ads"\n\n    objects ='},
    {"lifecycles =": "unused ="},
]


def make_migrations(*options):
    command = [sys.executable, "-B", "-m", "django", "makemigrations", "market", *options]
    subprocess.run(command, input="y\n" * 5, text=True, check=True)


def migrate(target):
    call_command("migrate", "market", target, verbosity=0)


def ask(query):
    with connection.cursor() as cursor:
        cursor.execute(query)
        return cursor.fetchall()


def standing():
    """The row's state and clocks, once a move and its rollback have shown that the rules work."""
    if ask("select attached from weir.lifecycles") == [(False,)]:
        return None
    ask("select weir.apply_transition('advert', '1', 'end')")
    ask("select weir.rollback_transition('advert', '1')")
    return ask("select state, entered_at, expires_at from weir.subject_status('advert', '1')")[0]


def add_advert():
    from django.contrib.auth.models import User

    from market.models import Advert

    Advert.objects.create(seller=User.objects.get_or_create(username="a")[0], status="live")


def main():
    make_migrations()
    for edit in EDITS:
        text = MODELS.read_text()
        for old, new in edit.items():
            text = text.replace(old, new)
        MODELS.write_text(text)
        make_migrations()
    make_migrations("--check")
    MODELS.write_text(ORIGINAL)

    django.setup()
    call_command("migrate", "auth", verbosity=0)
    migrate("0001")
    add_advert()
    _, *clocks = standing()
    states = ["live", "live", "shown", "shown", "shown", LONG, LONG, None]
    for step in [*range(8), *reversed(range(7))]:
        migrate(f"{step + 1:04}")
        assert standing() == (states[step] and (states[step], *clocks)), step
    migrate("zero")
    assert ask("select from weir.lifecycles") == []

    call_command("squashmigrations", "market", "0007", interactive=False, verbosity=0)
    migrate("0008")
    assert ask("select table_name from weir.lifecycles") == [('public."Small Ads"',)]


if __name__ == "__main__":
    ORIGINAL = MODELS.read_text()
    main()
