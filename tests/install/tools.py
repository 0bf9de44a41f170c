"""Each way to install or upgrade, as a user runs it."""

import subprocess
import sys

from alembic.migration import MigrationContext
from alembic.operations import Operations
from sqlalchemy import NullPool, create_engine

from pgweir.contrib.sqlalchemy import install
from tests.support import ROOT, psql

DJANGO = """
import sys, django
from django.conf import settings
from psycopg.conninfo import conninfo_to_dict
dsn = conninfo_to_dict(sys.argv[1])
engine = "django.db.backends.postgresql"
settings.configure(DATABASES={"default": dict(ENGINE=engine, NAME=dsn.pop("dbname"), OPTIONS=dsn)})
django.setup()
from django.db import connection
from pgweir.contrib.django.operations import InstallWeir
with connection.schema_editor() as editor:
    InstallWeir().database_forwards("shop", editor, None, None)
"""


def pgweir(*arguments):
    return subprocess.check_output([sys.executable, "-m", "pgweir", *arguments])


def yoyo(dsn, *arguments):
    url = dsn.replace("postgresql", "postgresql+psycopg", 1)
    command = [sys.executable, "-m", "yoyo", *arguments, "--batch", "--no-config-file"]
    return subprocess.check_output([*command, "--database", url], cwd=ROOT, text=True)


def by_migrate(cluster, dsn):
    pgweir("migrate", "--dsn", dsn)


def by_yoyo(cluster, dsn):
    yoyo(dsn, "apply", "migrations")


def by_printed_sql(cluster, dsn):
    psql(cluster, dsn, input=pgweir("sql"))


def by_django(cluster, dsn):
    subprocess.run([sys.executable, "-c", DJANGO, dsn], check=True)


def by_alembic(cluster, dsn):
    url = dsn.replace("postgresql", "postgresql+psycopg", 1)
    with create_engine(url, poolclass=NullPool).begin() as connection:
        Operations(MigrationContext.configure(connection)).execute(install())


TOOLS = [by_migrate, by_yoyo, by_printed_sql, by_django, by_alembic]
