"""What one role can learn of, and do to, the work of another."""

import pytest
from psycopg.conninfo import make_conninfo
from psycopg.types.json import Jsonb

from pgweir import Weir
from tests.jobs.support import claim, finish
from tests.listings import limit

FAR = "2999-01-01Z"


def member_of(db, login, role):
    member = login(None)
    db.run(f"grant {role.info.user} to {member.info.user}")
    return member


def test_a_lease_is_its_roles_even_if_the_token_is_known(db, login):
    holder, rival = login("use"), login("use")
    token = holder.call("acquire_lease", "k", "1 hour").token
    assert rival.rows("select key, token from weir.leases") == [("k", None)]
    assert not rival.call("renew_lease", "k", token, "1 microsecond")
    assert not rival.call("release_lease", "k", token)
    assert not rival.call("try_acquire_lease", "k", "1 hour").ok

    assert member_of(db, login, holder).call("renew_lease", "k", token, "1 hour")
    manager = login("manage")
    assert manager.call("release_lease", "k", manager.value("select token from weir.leases"))


def test_a_tickets_slot_is_freed_only_by_its_ticket(db, login):
    app = login("use")
    ticket = app.call("admit", {"leases": [{"key": "k"}]}).ticket
    assert not app.call("release_lease", "k", db.value("select token from weir.leases"))
    assert app.call("extend_admission", ticket).lost_leases == []
    app.call("settle_admission", ticket)
    assert db.rows("select from weir.leases") == []


@pytest.mark.parametrize("in_batch", [False, True])
@pytest.mark.parametrize("on_duplicate", ["keep", "replace", "debounce"])
def test_no_duplicate_touches_another_roles_job(db, login, on_duplicate, in_batch):
    def enqueue(role, **job):
        job |= {"job": "pay", "dedupe_key": "k", "on_duplicate": on_duplicate}
        if in_batch:
            return role.call("enqueue_jobs", Jsonb([job]))
        return role.call("enqueue_job", **job)

    app, rival = login("use"), login("use")
    first = enqueue(app, args={"to": "ann"})
    stored = db.row("select * from weir.jobs")
    assert enqueue(rival, args={"to": "bob"}, run_at=FAR, priority=9).created
    assert db.row("select * from weir.jobs where job_id = %s", first.job_id) == stored
    assert enqueue(member_of(db, login, app)) == (first.job_id, False)


def test_another_roles_job_supersedes_no_retry(db, login):
    login("use").call("enqueue_job", "pay", dedupe_key="k")
    running = claim(db, 1)
    login("use").call("enqueue_job", "pay", dedupe_key="k", on_duplicate="replace")
    finish(db, running, "failed", error="again")
    assert db.column("select status from weir.jobs") == ["pending", "pending"]


def test_jobs_and_leases_from_before_an_upgrade_stay_open_to_the_use_level(db, login):
    app = login("use")
    job_id = db.call("enqueue_job", "pay", {"to": "ann"}, dedupe_key="k").job_id
    token = db.call("acquire_lease", "k", "1 hour").token
    db.run("update weir_private.jobs set belongs_to = null")
    db.run("update weir_private.lease_holders set belongs_to = null")
    assert app.call("enqueue_job", "pay", dedupe_key="k") == (job_id, False)
    assert app.value("select args from weir.jobs") == {"to": "ann"}
    assert login("read").value("select args from weir.jobs") is None
    assert app.call("release_lease", "k", token)


def test_a_jobs_contents_show_only_to_its_role_and_to_managers(db, login, weir_dsn):
    app = login("use")
    for key in "secret 1", "secret 2":
        app.call("enqueue_job", "pay", {"card": "secret"}, dedupe_key=key, limit_key="secret")
    done, failed = claim(db, 2)
    db.call("report_progress", failed.job_id, failed.claim, '"secret"')
    finish(db, [done], "completed", result="secret")
    finish(db, [failed], "buried", error="secret", reason="secret")
    periodic = {"name": "p", "cron": "* * * * *", "time_zone": "UTC"}
    periodic |= {"job": {"job": "pay", "args": {"card": "secret"}}}
    db.call_rows("declare_periodic_jobs", Jsonb([periodic]), starting=True)

    everything = "select * from weir.jobs order by job_id"
    for role in app, member_of(db, login, app), login("manage"):
        assert role.rows(everything) == db.rows(everything)
    for role in login("read"), login("use"):
        assert [job.status for job in role.rows(everything)] == ["completed", "buried"]
        assert "secret" not in str(role.rows(everything) + role.rows("table weir.periodic_jobs"))
        assert role.rows("select from weir.jobs where args ? 'card'") == []
        with Weir(make_conninfo(weir_dsn, user=role.info.user)) as weir:
            assert [(job.args, job.result) for job in weir.list_jobs()] == [({}, None)] * 2


@pytest.mark.parametrize("level", ["read", "use"])
def test_no_view_names_a_subject_of_a_table_that_the_role_may_not_read(db, login, listings, level):
    key = 987654321
    effects = {"enqueues": ["index"], "costs": {"amount": 1, "owner": "u"}}
    listings.define(publish={"rate_limits": [limit(5, "subject")], **effects})
    db.call("configure", rate_key_prefix="a_%\\"), db.call("add_credits", "u", 5)
    listings.add(key)
    listings.apply(key, "publish")
    listings.undo(key), listings.apply(key, "publish")
    listings.call("schedule_transition", key, "close", FAR)
    listings.call("freeze_subject", key)
    db.call("spend_rate_limit", "plain", 5, "1 hour")
    role = login(level)

    def views_that_name_it():
        views = role.column("""
            select oid::regclass::text from pg_class where relnamespace = 'weir'::regnamespace
              and relkind = 'v' and has_table_privilege(oid, 'select')""")
        return {view for view in views if str(key) in str(role.rows(f"table {view}"))}

    assert views_that_name_it() == set()
    assert role.column("select key from weir.rate_limits") == ["plain"]
    db.run(f"grant select on listings to {role.info.user}")
    assert {"weir.rate_limits", "weir.subjects", "weir.freezes"} <= views_that_name_it()


def test_the_health_check_quotes_no_row_to_a_reader(db, login, listings):
    listings.add(987654321, status="active")
    ttl = listings.function("lasts", "interval", "raise 'secret'", context=False)
    listings.define(active={"ttl": {"function": ttl}, "expires_via": "expire"})
    listings.sweep()
    assert "987654321" in str(login("manage").call_rows("check_health"))
    findings = str(login("read").call_rows("check_health"))
    assert "could not be adopted" in findings
    assert "987654321" not in findings and "secret" not in findings


def test_the_planner_has_hardly_any_keys_to_show(db, listings):
    listings.define()
    db.run("insert into listings (id) select generate_series(1, 500); analyze weir_private.records")
    stats = db.row("""select n_distinct, cardinality(histogram_bounds), most_common_vals::text
                      from pg_stats where tablename = 'records' and attname = 'subject'""")
    assert stats == (-1, 2, None)
