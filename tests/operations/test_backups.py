import subprocess
from datetime import timedelta

import pytest

from pgweir import Weir
from pgweir.schema import migrate
from tests.listings import Listings, quota
from tests.support import Db, psql, raises


@pytest.mark.parametrize("options", [[], ["--no-acl"]])
def test_everything_survives_a_dump_and_restore(
    weir_cluster, weir_dsn, empty_dsn, listings, db, login, options
):
    limit = listings.function("places", "integer", "return 1", context=False)
    listings.define(active=quota({"function": limit}, "user_id"), bump={"max_occurrences": 1})
    listings.add(1, 2)
    listings.apply(1, "publish", "bump")
    db.call("add_credits", "u", 100, idempotency_key="k", expires_at="2999-01-01Z")
    db.call("hold_credits", "u", 30, timedelta(days=1)), db.call("enqueue_job", "a")
    role = login("use").info.user

    dump = subprocess.check_output([weir_cluster.binaries / "pg_dump", "-Fc", *options, weir_dsn])
    subprocess.run(
        [weir_cluster.binaries / "pg_restore", "-e", "-d", empty_dsn], input=dump, check=True
    )

    assert migrate(empty_dsn) == []
    with Db.open(empty_dsn) as restored:
        there = Listings(restored)
        assert (there.attempt(2, "publish"), there.attempt(1, "bump")) == (
            ["quota_exceeded"],
            ["max_occurrences_reached"],
        )
        assert there.undo(1) == []
        with raises("WR103"):
            restored.run("update listings set status = 'closed'")
        assert restored.call("add_credits", "u", 100, idempotency_key="k").replayed
        assert (restored.call("credit_available", "u"), restored.call_rows("verify_credits")) == (
            70,
            [],
        )
        assert restored.call("enqueue_job", "a").job_id == 2

        assert any(f.topic == "grants" for f in restored.call_rows("check_health")) == bool(options)
        restored.call("reset_access")
        assert restored.rows("select from weir_private.granted where grantee = 0") == []
        assert restored.rows("select * from weir.access_levels") == (
            [] if options else [(role, "use")]
        )


def test_a_schema_only_restore_works_after_migrate(
    weir_cluster, weir_dsn, empty_dsn, listings, cli
):
    rate = {"rate_limits": [{"max_hits": 5, "per": "1 hour", "scope": "actor"}]}
    listings.define(active=quota(1, "user_id"), publish=rate)
    dump = subprocess.check_output([weir_cluster.binaries / "pg_dump", "--schema-only", weir_dsn])
    psql(weir_cluster, empty_dsn, input=dump)

    doctor = cli("doctor", "--dsn", empty_dsn)
    assert (doctor.returncode, "pgweir migrate" in doctor.stdout) == (1, True)
    assert migrate(empty_dsn) == []
    with Db.open(empty_dsn) as restored, Weir(empty_dsn) as weir:
        there = Listings(restored)
        there.add(1, 2)
        assert weir.lifecycle("listing").subject(1).apply("publish", reason="why", actor="a")
        assert there.attempt(2, "publish") == ["quota_exceeded"]
        assert weir.configure(max_reason_length=7).rate_key_prefix == "weir"
        assert {finding.severity for finding in weir.check_health()} <= {"warning"}


def test_uninstalling_leaves_the_applications_table_as_it_was(listings, db, weir_dsn):
    listings.define(active=quota(1, "user_id"))
    listings.add(1, status="active")
    db.run("drop schema weir, weir_caller, weir_private cascade")
    assert db.rows("select from pg_trigger") == []
    assert db.column("update listings set status = status || '!' returning status") == ["active!"]
    assert migrate(weir_dsn)
