"""django-fsm-2 with django-fsm-log, made race-free with a row lock and a locked count."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module

import django
from django.conf import settings
from django.core.management import call_command
from django.db import connection
from psycopg.conninfo import conninfo_to_dict

from bench import data
from bench.harness import Bench


@contextmanager
def transitions(bench: Bench, rows: int) -> Iterator[Callable[[int, str], None]]:
    options = conninfo_to_dict(bench.dsn)
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname")}
    settings.configure(
        DATABASES={"default": {**database, "OPTIONS": options}},
        INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes", "django_fsm_log"],
    )
    django.setup()
    call_command("migrate", verbosity=0)
    data.listings_table(bench, "fsm_listings", rows)
    bench.run("""create table fsm_users as select distinct user_id as id from fsm_listings;
                 alter table fsm_users add primary key (id)""")
    try:
        yield import_module("bench.peers.fsm_models").apply
    finally:
        connection.close()
