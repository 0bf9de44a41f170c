"""Upgrading while the released package keeps calling."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest

from pgweir import WeirError
from pgweir.schema import MIGRATIONS, migrate
from tests.install.conftest import RELEASE
from tests.listings import TABLE, Listings, quota
from tests.support import ROOT, Db, wait_until
from tests.test_docs import PRELUDE, steps_of

EFFECTS = """
    select count(*) filter (where kind = 'deduct') as deduct,
           count(*) filter (where kind = 'capture') as hold,
           count(*) filter (where kind = 'transfer') as transfer,
           (select coalesce(sum(hits), 0) from weir.rate_limits where key = 'k') as hit,
           (select count(*) from weir.jobs) as enqueue,
           (select count(*) from weir.lifecycle_history where kind = 'transition') as move
    from weir.credit_entries where owner = 'u'"""


def test_no_call_is_lost_and_only_a_waiting_transition_may_fail(old_dsn, old_db, old_python):
    def wait_for_more():
        before = old_db.row(EFFECTS)
        wait_until(lambda: all(n > m + 5 for n, m in zip(old_db.row(EFFECTS), before, strict=True)))

    old_db.run(TABLE)
    rate = {"rate_limits": [{"max_hits": 10**9, "per": "1 day", "scope": "actor"}]}
    Listings(old_db).define(active=quota(9, "user_id"), reopen=rate)
    Listings(old_db).add(*range(9), status="active")
    old_db.call("add_credits", "u", 10**9)
    old_db.call("add_credits", "u", 10**9, expires_at="2999-01-01Z")

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with old_python(old_dsn, Path(__file__).with_name("traffic.py"), **pipes) as traffic:
        wait_for_more()
        assert migrate(old_dsn)
        wait_for_more()
        report = json.loads(traffic.communicate()[0])

    assert not report["package"].startswith(str(ROOT / "pylib"))
    assert [error for error in report["errors"] if not error.startswith("move:")] == []
    assert len(report["errors"]) <= 1
    assert report["done"] == old_db.row(EFFECTS)._asdict()
    assert old_db.call_rows("verify_credits") == []


@pytest.mark.parametrize("earlier_calls", [0, 1, 9])
def test_an_enqueue_that_waited_for_the_upgrade_is_told_to_retry(old_dsn, old_db, earlier_calls):
    with ThreadPoolExecutor(1) as pool, Db.open(old_dsn) as caller:
        for _ in range(earlier_calls):
            caller.call("enqueue_job", "a")
        with old_db.transaction():
            old_db.run("lock table weir_private.jobs")
            waiting = pool.submit(caller.call, "enqueue_job", "a")
            wait_until(lambda: old_db.rows("select from pg_locks where not granted"))
            old_db.execute(max(MIGRATIONS.glob("*.sql")).read_bytes())
        assert isinstance(waiting.exception(), psycopg.errors.SerializationFailure)
        assert caller.call("enqueue_job", "a").created


def test_it_gives_way_to_an_open_transaction_and_tries_again(old_dsn, old_db):
    with ThreadPoolExecutor(1) as pool, Db.open(old_dsn) as other:
        with old_db.transaction():
            old_db.call("add_credits", "u", 1)
            upgrade = pool.submit(migrate, old_dsn)
            wait_until(lambda: other.rows("select from pg_locks where not granted"))
            assert other.call("add_credits", "v", 1).ok
        assert upgrade.result()


def test_it_waits_a_bounded_time_and_names_what_is_in_use(old_dsn, old_db):
    with old_db.transaction():
        old_db.call("add_credits", "u", 1)
        with pytest.raises(WeirError, match="credit_owners in use") as caught:
            migrate(f"{old_dsn}&options=-clock_timeout%3D20")
    assert (caught.value.code, old_db.call("schema_version")) == ("lock_timeout", 1)


@pytest.mark.parametrize("name", ["credits", "metered", "limits", "lifecycles", "jobs"])
def test_the_released_package_runs_its_docs_on_the_new_schema(
    weir_cluster, weir_dsn, old_python, tmp_path, name
):
    page = tmp_path / "page.md"
    text = subprocess.check_output(
        ["git", "show", f"{RELEASE}:docs/{name}.md"], cwd=ROOT, text=True
    )
    page.write_text(re.sub(r"(?m)^\$ pgweir", f"$ {sys.executable} -m pgweir", text))
    (tmp_path / "page.py").write_text("\n".join([PRELUDE, *steps_of(page)]))
    assert old_python(weir_dsn, "page.py", weir_cluster.binaries / "psql", cwd=tmp_path).wait() == 0
