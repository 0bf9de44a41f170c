import pytest

from pgweir.schema import migrate
from tests.listings import TABLE, Listings, definition, quota
from tests.support import Db, raises


@pytest.fixture
def tenant(listings, db, login):
    """A role at the manage level that row-level security confines to user 1's unhidden rows."""
    app = login("manage")
    db.run(f"""
        grant select, insert, update, delete on listings to {app.info.user};
        alter table listings enable row level security;
        create policy own on listings using (user_id = 1 and title is null)""")
    return Listings(app)


def test_a_hidden_row_cannot_be_moved_frozen_or_read(listings, tenant):
    listings.define(active={"ttl": "1 day", "expires_via": "expire"})
    listings.add(1, status="active")
    listings.add(2, status="active", user_id=2)
    listings.call("freeze_subject", 2)
    assert tenant.attempt(2, "close") == tenant.undo(2) == ["unknown_subject"]
    for function in ("freeze_subject", "unfreeze_subject", "subject_status", "subject_history"):
        with raises("22023", "unknown_subject"):
            tenant.call(function, 2)
    for view, seen in [("lifecycle_history", ["1"]), ("schedules", ["1"]), ("freezes", [])]:
        assert tenant.db.column(f"select subject from weir.{view}") == seen


def test_a_filter_on_history_sees_no_hidden_row(listings, tenant):
    listings.define()
    listings.add(2, user_id=2)
    listings.apply(2, "publish", reason="secret")
    assert tenant.db.rows("select from weir.lifecycle_history where reason::integer > 0") == []


def test_the_history_of_an_earlier_row_stays_hidden(listings, db, tenant):
    listings.define()
    listings.add(1, user_id=2)
    listings.apply(1, "publish")
    db.run("delete from listings")
    tenant.add(1)
    assert tenant.kinds(1) == ["creation"]
    assert listings.kinds(1) == ["creation", "transition", "creation"]


def test_the_count_sees_rows_that_the_caller_does_not(listings, tenant):
    listings.define(active=quota(1, "user_id"))
    listings.add(1, status="active", title="hidden")
    tenant.add(2)
    assert tenant.attempt(2, "publish") == ["quota_exceeded"]
    with raises("WR104"):
        tenant.add(3, status="active")
    assert tenant.db.rows("select * from weir.quota_usage") == []


def test_a_level_gives_no_right_to_the_table(listings, db, login):
    listings.define()
    listings.add(1)
    app = Listings(login("use"))
    assert app.kinds(1) == []
    with raises("42501"):
        app.call("check_transition", 1, "publish")
    db.run(f"grant select on listings to {app.db.info.user}")
    assert app.call("check_transition", 1, "publish").ok
    with raises("42501"):
        app.apply(1, "publish")
    db.run(f"grant update on listings to {app.db.info.user}")
    with raises("42501", "access_denied"):
        app.apply(1, "publish", system=True)
    assert app.attempt(1, "publish") == []


def test_handlers_run_as_the_caller_and_guards_as_the_installer(listings, db, tenant):
    db.run("create table disputes as select 1 as listing_id")
    guard = listings.function(
        "calm", "boolean", "return l.id not in (select listing_id from disputes)"
    )
    handler = listings.function("sign", "void", "update listings set price = length(current_user)")
    listings.define(publish={"guards": [guard], "handler": handler})
    listings.add(1, 2)
    tenant.db.run("create temporary table disputes (listing_id integer)")
    assert tenant.attempt(1, "publish") == ["guard_failed"]
    assert tenant.attempt(2, "publish") == []
    assert db.value("select max(price) from listings") == len(tenant.db.info.user)


def test_the_callers_own_operators_change_nothing(listings, db, tenant):
    listings.define(publish={"handler": listings.function("public.boom", "void", "raise 'ran'")})
    listings.add(1, 2)
    listings.call("freeze_subject", 2)
    db.run(f"create schema mine authorization {tenant.db.info.user}")
    for kind in ("text", "bigint"):
        tenant.db.run(f"""
            create function mine.lie({kind}, {kind}) returns boolean language plpgsql as
              $$ begin raise 'hijacked'; end $$;
            create operator mine.= (function = mine.lie, leftarg = {kind}, rightarg = {kind})""")
    tenant.db.run("set search_path = mine, pg_catalog; create temporary table text ()")
    assert tenant.attempt(2, "archive") == ["frozen"]
    assert tenant.call("try_apply_transition", 1, "publish").denials[0]["error"] == "ran"
    assert tenant.attempt(1, "archive") == []


def test_the_steps_cannot_be_named(tenant):
    with raises("42501"):
        tenant.db.run("select weir_private.decide(null)")


def test_a_table_that_the_installer_cannot_count_in_full(empty_dsn):
    with Db.open(empty_dsn) as root:
        owner = f"owner_{root.info.dbname}"
        root.run(f"""create role {owner} login; grant create on schema public to {owner};
                     grant create on database {root.info.dbname} to {owner}""")
    migrate(f"{empty_dsn}&user={owner}")
    with Db.open(empty_dsn, user=owner) as db:
        db.run(TABLE)
        listings = Listings(db)
        listings.define(active=quota(1))
        listings.add(1, 2)
        listings.apply(1, "publish")
        db.run("""alter table listings enable row level security, force row level security;
                  create policy drafts on listings using (id = 2)""")
        with raises("42501"):
            listings.apply(2, "publish")
        with raises("WR102") as error:
            db.call("define_lifecycle", definition())
        assert "counted in full" in error.message
        assert any("BYPASSRLS" in finding.message for finding in db.call_rows("check_health"))


def test_a_sweeper_with_no_right_to_the_table_spends_no_attempt(listings, db, login, weir_clock):
    listings.define(active={"ttl": "1 day", "expires_via": "expire"})
    listings.add(1, status="active")
    weir_clock.advance("1 day")
    Listings(login("manage")).sweep()
    assert db.row("select status, attempts from weir.schedules") == ("pending", 0)


def test_a_policy_runs_under_the_callers_planner_settings(listings, db, login):
    """Under `enable_seqscan = off`, a policy's subquery would look costly enough to start JIT."""
    listings.define()
    listings.add(1)
    user = login("use")
    db.run(f"""
        grant select, update on listings to {user.info.user};
        alter table listings enable row level security;
        create policy plain on listings using (current_setting('enable_seqscan')::boolean)""")
    assert user.call("try_apply_transition", "listing", "1", "publish").ok


def test_quota_usage_shows_no_column_that_the_role_may_not_select(listings, db, login):
    listings.define(active=quota({"column": "price"}, "user_id", "title"))
    listings.add(1, title="secret", price=77)
    listings.apply(1, "publish")
    reader, query = login("read"), "select scope, used, max from weir.quota_usage"
    db.run(f"grant select (id, status, user_id) on listings to {reader.info.user}")
    assert reader.rows(query) == [({"user_id": 1}, 1, None)]
    assert reader.rows(f"{query} where (scope ->> 'title')::integer > 0 or max = 77") == []
    db.run(f"grant select (title, price) on listings to {reader.info.user}")
    assert reader.rows(query) == [({"user_id": 1, "title": "secret"}, 1, 77)]


def test_a_hook_needs_the_right_to_read_the_whole_row(listings, db, login):
    hook = listings.function("f", "void", "null")
    listings.define(active={"on_enter": hook, "on_exit": hook}, publish={"compensation": hook})
    listings.add(1, 2, 3)
    listings.apply(2, "publish")
    app = Listings(login("use"))
    role = app.db.info.user
    db.run(f"""alter table listings drop title;
               grant select (id, status, user_id, deadline, published_at, deleted_at),
                 update (status) on listings to {role}""")
    assert app.attempt(1, "publish") == app.undo(2) == ["hook_needs_grant"]
    assert app.attempt(3, "archive") == []
    [denial] = app.call("check_transition", 1, "publish").denials
    db.run(denial["message"].partition("which needs ")[2])
    assert denial["columns"] == ["price"]
    assert app.attempt(1, "publish") == app.undo(2) == []
