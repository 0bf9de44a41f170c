"""Whole projects, through what ordinarily happens to them, and beside other libraries."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT

SETTINGS = """
import os
from psycopg.conninfo import conninfo_to_dict
dsn = conninfo_to_dict(os.environ["PGWEIR_DSN"])
DATABASES = {"default": {
    "ENGINE": "django.db.backends.postgresql", "NAME": dsn.pop("dbname"), "OPTIONS": dsn}}
SECRET_KEY, DEFAULT_AUTO_FIELD = "only for tests", "django.db.models.BigAutoField"
INSTALLED_APPS = ["django.contrib.contenttypes", "pgweir.contrib.django", "pay"]
"""
BASE = """
from django.db import models
from pgweir import State
from pgweir.contrib.django.models import LifecycleMixin, ModelDefinition, ModelTransition
class Payable(LifecycleMixin):
    status = models.CharField(max_length=9, default="due")
    lifecycles = (ModelDefinition(
        "%(app_label)s_%(class)s", initial="due", states={"due": State(), "paid": State()},
        transitions={"pay": ModelTransition(["due"], "paid")}),)
    class Meta:
        abstract = True
"""
PAYOUT = BASE + "class Payout(Payable): pass\n"
PRELUDE = """
import django, pytest
django.setup()
from django.apps import apps
from django.core.management import CommandError, call_command as run
from django.db import connection
import pgweir
from pgweir.contrib.django import get_weir
model, weir = apps.get_model, get_weir()
"""


class Project:
    def __init__(self, folder, dsn):
        self.folder, self.dsn = folder, dsn
        self.write({"settings.py": SETTINGS, "pay/models.py": PAYOUT})

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).with_name("__init__.py").touch()
            (self.folder / name).write_text(text)
        (self.folder / "__init__.py").unlink(missing_ok=True)

    def python(self, *arguments, status=0):
        variables = {"PGWEIR_DSN": self.dsn, "DJANGO_SETTINGS_MODULE": "settings"}
        done = subprocess.run(
            [sys.executable, "-B", *arguments],
            cwd=self.folder,
            env=os.environ | variables | {"PYTHONPATH": str(ROOT / "pylib")},
            input="y\n",
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def run(self, script):
        return self.python("-c", PRELUDE + script)


@pytest.fixture
def project(tmp_path, weir_dsn):
    return Project(tmp_path, weir_dsn)


MAKE_AND_MIGRATE = """
run("makemigrations", "pay")
import importlib; importlib.invalidate_caches()
run("migrate")
"""
FUND_AND_FREEZE = """
row = model("pay.Payout").objects.create()
weir.credits(row).add(100, idempotency_key="webhook")
row.subject().freeze()
"""
STILL_THERE = """
row = model("{}").objects.get()
assert weir.credits(row).add(100, idempotency_key="webhook").replayed
assert (weir.credits(row).owner, weir.credits(row).balance()) == ("pay.payout:1", 100)
assert row.subject().status().frozen and len(row.subject().history()) == 2
run("makemigrations", "--check")
"""


def test_keys_and_records_outlast_a_rename_and_a_new_database_agrees(project, empty_dsn):
    project.run(MAKE_AND_MIGRATE + FUND_AND_FREEZE)
    project.write({"pay/models.py": BASE + "class Remittance(Payable): pass"})
    project.run(MAKE_AND_MIGRATE)
    project.run(STILL_THERE.format("pay.Remittance"))

    namesake = "class Remittance(Payable): pass\nclass Payout(models.Model): pass"
    project.write({"pay/models.py": BASE + namesake})
    project.dsn = empty_dsn
    keys = '[weir.credits(model("pay", name)(pk=1)).owner for name in ("Remittance", "Payout")]'
    project.run(f'{MAKE_AND_MIGRATE}assert {keys} == ["pay.payout:1", "pay.payout+:1"], {keys}')


MIGRATION = """
from django.db import migrations, models
from django.db.migrations import *
class Migration(migrations.Migration):
    dependencies, operations = [{}], [{}]
"""
LEAVING = """SeparateDatabaseAndState(
    [AlterModelTable("Payout", "bank_payout")], [DeleteModel("Payout")])"""
ARRIVING = """SeparateDatabaseAndState([], [CreateModel("Payout", [
    ("id", models.BigAutoField(
        auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
    ("status", models.CharField(max_length=9, default="due"))], {"abstract": False})])"""

BACK_AND_STILL_GUARDED = """
run("migrate", "pay", "0001")
assert weir.lifecycle("pay_payout").subject(1).status().frozen
with pytest.raises(pgweir.DirectStateWrite):
    connection.cursor().execute("update pay_payout set status = 'paid'")
"""


def test_keys_and_records_outlast_a_move_to_another_app(project):
    project.run(MAKE_AND_MIGRATE + FUND_AND_FREEZE)
    project.write(
        {
            "settings.py": SETTINGS + "INSTALLED_APPS += ['bank']",
            "pay/models.py": "",
            "bank/models.py": PAYOUT,
            "pay/migrations/0002_go.py": MIGRATION.format("('pay', '0001_initial')", LEAVING),
            "bank/migrations/0001_come.py": MIGRATION.format("('pay', '0002_go')", ARRIVING),
        }
    )
    project.run(MAKE_AND_MIGRATE.replace(', "pay"', ""))
    project.run(STILL_THERE.format("bank.Payout") + BACK_AND_STILL_GUARDED)


IS_GUARDED = """
with pytest.raises(pgweir.DirectStateWrite):
    model("pay.Payout").objects.filter(pk=model("pay.Payout").objects.create().pk).update(status="paid")
"""
TRIGGERED = """
import pgtrigger
class Receipt(models.Model):
    class Meta:
        triggers = [pgtrigger.Protect(name="kept", operation=pgtrigger.Delete)]
"""
ROUTER = """
class ByModel:
    def allow_migrate(self, db, app_label, model_name=None, **hints):
        return app_label != "pay" or model_name in ("payout", "receipt")
DATABASE_ROUTERS = [ByModel()]
"""


@pytest.mark.parametrize("place", [0, 9], ids=["before", "after"])
def test_beside_pgtrigger_and_a_router_that_decides_by_model(project, place):
    settings = f"{SETTINGS}{ROUTER}INSTALLED_APPS.insert({place}, 'pgtrigger')"
    project.write({"settings.py": settings, "pay/models.py": PAYOUT + TRIGGERED})
    printed = project.run(MAKE_AND_MIGRATE + IS_GUARDED)
    assert "Define lifecycle pay_payout" in printed and "Create trigger kept" in printed


def test_a_lifecycle_that_is_not_in_force_is_never_silent(project):
    project.write({"pay/models.py": PAYOUT.replace("lifecycles =", "unused =")})
    project.run(MAKE_AND_MIGRATE)
    project.write({"pay/models.py": PAYOUT})
    printed = project.run("""
Payout = model("pay.Payout")
for write in (Payout().save, lambda: Payout.objects.bulk_create([Payout()])):
    with pytest.raises(django.core.exceptions.ImproperlyConfigured, match="not in force"):
        write()
run("check", databases=["default"])
with pytest.raises(CommandError):
    run("pgweir_doctor")
""")
    assert all(text in printed for text in ("pgweir.W001", "pgweir.W002", "models: problem: the"))


CHARGED = """
class Studio(models.Model): pass
class Gig(LifecycleMixin):
    status = models.CharField(max_length=9, default="due")
    studio = models.ForeignKey(Studio, models.CASCADE)
    lifecycles = (ModelDefinition(
        "gig", initial="due", states={"due": State(), "paid": State()},
        transitions={"pay": ModelTransition(["due"], "paid", transfers=[
            Transfer(Column("studio", prefix="pay.studio:"),
                     Column("studio", prefix="gigs.studio:"), 1),
            Transfer(Column("studio", prefix="escrow:"), "fees", 1)])}),)
"""


def test_a_prefix_that_is_not_that_of_its_foreign_keys_model_is_reported(project):
    project.write({"pay/models.py": "from pgweir import Column, Transfer" + BASE + CHARGED})
    printed = project.run(MAKE_AND_MIGRATE + 'run("check", databases=["default"])')
    assert printed.count("W002") == 1 and "'gigs.studio:', but the keys of pay.Studio" in printed


TENANTS = """
DATABASES["default"]["ENGINE"] = "django_tenants.postgresql_backend"
DATABASE_ROUTERS = ["django_tenants.routers.TenantSyncRouter"]
SHARED_APPS, TENANT_APPS = ["django_tenants", *INSTALLED_APPS], ["crm"]
INSTALLED_APPS = SHARED_APPS + TENANT_APPS
TENANT_MODEL, TENANT_DOMAIN_MODEL = "pay.Tenant", "pay.Domain"
"""
TENANT_MODELS = """
from django_tenants.models import DomainMixin, TenantMixin
class Tenant(TenantMixin): pass
class Domain(DomainMixin): pass
"""
APART = """
from django_tenants.utils import tenant_context
run("check")
shared, owners = model("pay.Payout").objects.create(), []
for name in ("acme", "zeta"):
    with tenant_context(model("pay.Tenant").objects.create(schema_name=name)):
        member = model("crm.Member").objects.create()
        owners += [(weir.credits(member).owner, weir.credits(member).add(5).balance)]
        assert weir.credits(shared).owner == "pay.payout:1" and shared.buttons()
assert owners == [("acme/crm.member:1", 5), ("zeta/crm.member:1", 5)], owners
"""


def test_tenants_owners_are_apart_and_their_lifecycles_are_refused(project):
    member = "from django.db import models\nclass Member(models.Model): pass\n"
    files = {"settings.py": SETTINGS + TENANTS, "crm/models.py": member}
    project.write(files | {"pay/models.py": PAYOUT + TENANT_MODELS})
    project.run(MAKE_AND_MIGRATE.replace('"pay"', '"pay", "crm"') + APART + IS_GUARDED)
    project.write({"crm/models.py": member + PAYOUT})
    printed = project.run("""
with pytest.raises(CommandError, match="pgweir.E006"):
    run("check")
run("makemigrations", "crm")
with pytest.raises(django.core.exceptions.ImproperlyConfigured, match="each tenant would have"):
    run("migrate")
""")
    assert "Define lifecycle crm_payout" in printed


WITHOUT_DATABASE = """
import pgweir
from django.test import SimpleTestCase
class Simple(SimpleTestCase):
    def test_it(self):
        jobs = pgweir.Jobs()
        for write in (lambda: pgweir.Weir().credits("u").add(1), jobs.job(print_it).enqueue):
            with self.assertRaisesMessage(pgweir.InvalidArgument, "no test database"):
                write()
def print_it() -> None: pass
"""


@pytest.mark.parametrize("runner", ["django test", "pytest -p no:cacheprovider pay/tests.py"])
def test_a_test_without_a_database_cannot_reach_the_real_one(project, db, runner):
    project.write({"pay/tests.py": WITHOUT_DATABASE})
    assert "1 " in project.python("-m", *runner.split())
    assert db.rows("select from weir.credit_entries union all select from weir.jobs") == []


def test_flush_erases_a_ledger_only_when_told_to(project):
    project.run(f"""{MAKE_AND_MIGRATE}{FUND_AND_FREEZE}
with pytest.raises(CommandError, match="dumpdata does not save"):
    run("flush", interactive=False)
assert weir.credits(model("pay.Payout").objects.get()).balance() == 100
run("flush", "--with-ledger", interactive=False)
assert weir.credits(row).balance() == 0
""")
