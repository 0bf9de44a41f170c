import subprocess
from datetime import timedelta

import pytest
from psycopg.types.json import Jsonb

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


@pytest.mark.parametrize("options", [[], ["--schema-only"]])
@pytest.mark.parametrize("reach", ["usage on schema weir, weir_caller", "pg_read_all_data"])
def test_a_restore_without_grants_lets_no_stranger_make_credit(
    weir_cluster, weir_dsn, empty_dsn, login, options, reach
):
    role = login(None).info.user
    dump = [weir_cluster.binaries / "pg_dump", "--no-acl", *options, weir_dsn]
    psql(weir_cluster, empty_dsn, input=subprocess.check_output(dump))

    with Db.open(empty_dsn) as installer, Db.open(empty_dsn, user=role) as stranger:
        installer.call("add_credits", "u", 100), installer.call("deduct_credits", "u", 10)
        installer.run(f"grant {reach} to {role}")
        for name, *arguments in [
            ("add_credits", "u", 1),
            ("set_credits", "u", 1000),
            ("modify_credits_batch", Jsonb([{"owner": "u", "amount": 1}])),
            ("refund_credits", "u", 2),
            ("transfer_credits", "u", "v", 1),
            ("set_allowance", "u", 10),
            ("set_minimum_balance", "u", -5),
            ("enqueue_job", "top_up"),
            ("validate_lifecycle", {}),
            ("detach_lifecycle", "listing"),
        ]:
            with raises("42501", "access_denied"):
                stranger.call(name, *arguments)

        installer.run(f"revoke {reach} from {role}")
        installer.call("grant_access", role, "manage")
        assert stranger.call("add_credits", "u", 1).balance == 91


def test_the_check_for_lost_grants_is_not_made_at_each_call(db):
    db.call("add_credits", "u", 100)
    db.run("set track_functions = 'all'")
    for _ in range(10):  # until every plan is cached
        db.call("deduct_credits", "u", 1)
    calls = "select pg_stat_get_xact_function_calls('weir_private.grants_are_lost'::regproc)"
    with db.transaction():
        before = db.value(calls)
        db.call("deduct_credits", "u", 1)
        assert db.value(calls) == before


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
