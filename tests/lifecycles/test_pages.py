"""Reading many subjects at once, and reading little of what is long."""

import json
from datetime import timedelta

import pytest

from tests.listings import Listings, quota
from tests.support import raises

JOIN = """
    select l.id, s.state, s.version from listings l
    join weir.subjects s on s.lifecycle = 'listing' and s.subject = l.id::text"""
OPTIONAL_JOIN = JOIN.replace("join", "left join") + " where l.id <= 100"


def plan_of(db, query):
    db.run(query)  # so that filling the connection's caches is not counted
    return db.value(f"explain (analyze, buffers, timing off, format json) {query}")[0]["Plan"]


def pages(db, query):
    plan = plan_of(db, query)
    return plan["Shared Hit Blocks"] + plan["Shared Read Blocks"]


def rows_handled(plan):
    own = plan["Actual Rows"] + sum(n for key, n in plan.items() if key.startswith("Rows Removed"))
    return own * plan["Actual Loops"] + sum(map(rows_handled, plan.get("Plans", [])))


@pytest.fixture
def reader(listings, db, login):
    role = login("read")
    db.run(f"grant select on listings to {role.info.user}")
    role.run("set default_transaction_read_only = on")
    return role


def hide_other_users(db):
    db.run("""alter table listings enable row level security;
              create policy own on listings using (user_id = 1)""")


def test_a_page_has_each_subjects_buttons_in_the_order_given(listings, db, reader):
    listings.define(active=quota(1), close={"requires_actor": True})
    listings.add(1, 2), listings.add(3, user_id=2)
    listings.apply(2, "publish")
    hide_other_users(db)
    for options in ({}, {"actor": "ann"}, {"system": True}):
        keys = ["2", "9", "x", "3", "1"]
        assert reader.call_rows("list_page_transitions", "listing", keys, **options) == [
            (key, *option)
            for key in "21"
            for option in reader.call_rows("list_transitions", "listing", key, **options)
        ]


def test_a_page_of_statuses_includes_rows_that_have_no_record(listings, db, reader):
    listings.add(1, status="closed")
    listings.define()
    listings.add(2), listings.add(3, user_id=2)
    hide_other_users(db)
    assert reader.call_rows("list_page_statuses", "listing", ["2", "3", "9", "1"]) == [
        (key, *listings.status(key)) for key in "21"
    ]


@pytest.mark.parametrize("function", ["list_page_transitions", "list_page_statuses"])
def test_a_bad_page_is_refused(listings, db, function):
    listings.define()
    assert db.call_rows(function, "listing", list(map(str, range(10_000)))) == []
    for lifecycle, subjects, code in [
        ("listing", ["1"] * 10_001, "batch_too_large"),
        ("listing", None, "missing_argument"),
        ("listing", ["1", None], "missing_argument"),
        ("other", [], "unknown_lifecycle"),
    ]:
        with raises("22023", code):
            db.call_rows(function, lifecycle, subjects)


def test_the_view_agrees_with_each_status(listings, db, reader, weir_clock):
    listings.define(active={"ttl": "9 days", "expires_via": "expire"})
    listings.add(1, 2, 3, 4)
    for key in (1, 2):
        listings.apply(key, "publish")
    listings.call("set_expiry", 2, None)
    listings.call("freeze_subject", 2)
    listings.call("freeze_subject", 3, weir_clock.now() + timedelta(days=1))
    for frozen in (["2", "3"], ["2"]):
        rows = reader.rows("select * from weir.subjects order by subject")
        assert [row.subject for row in rows if row.frozen] == frozen and len(rows) == 4
        for row in rows:
            status = listings.status(row.subject)
            assert row[2:] == tuple(getattr(status, name) for name in row._fields[2:])
        weir_clock.advance("1 day")


def test_the_view_joins_by_index(listings, db, reader):
    listings.define()
    db.run("insert into listings (id, user_id) select n, 1 from generate_series(1, 20000) n")
    db.run("analyze listings, weir_private.records")
    for has_policies in (False, True):
        for page in ("where l.id between 501 and 600", "order by l.id desc limit 100"):
            assert len(reader.rows(f"{JOIN} {page}")) == 100
            assert pages(reader, f"{JOIN} {page}") < 1000
            assert rows_handled(plan_of(reader, f"{JOIN} {page}")) < 3000
        assert pages(reader, OPTIONAL_JOIN) < 1000
        if not has_policies:
            assert rows_handled(plan_of(reader, JOIN)) < 20 * 20000
            hide_other_users(db)


@pytest.mark.parametrize("hidden_by", ["policy", "grant"])
def test_no_condition_on_the_view_sees_a_hidden_row(listings, db, reader, hidden_by):
    listings.define()
    listings.add(1), listings.add(2, user_id=2, status="closed")
    db.run("""
        analyze weir_private.records;
        create function noted(text) returns boolean language plpgsql cost 1e-45 as
          $$ begin raise notice '%', $1; return true; end $$""")
    hide_other_users(db)
    if hidden_by == "grant":
        db.run(f"revoke select on listings from {reader.info.user}")
    noted, visible = set(), hidden_by == "policy"
    reader.add_notice_handler(lambda notice: noted.add(notice.message_primary))
    query = "select subject from weir.subjects where "
    assert reader.column(query + "noted(subject) and noted(state)") == ["1"] * visible
    assert reader.column(query + "1 / (subject::integer - 2) < 0") == ["1"] * visible
    assert reader.column(query + "subject = '2' and noted(state)") == []
    assert noted == ({"1", "draft"} if visible else set())


def test_a_page_of_history_and_a_rollback_read_only_their_rows(listings, db):
    listings.define()
    listings.add(1, *range(2, 50))
    listings.apply(1, "publish")
    db.run("""
        insert into weir_private.history (lifecycle, subject, kind, version, created_at)
        select 'listing', '1', 'freeze', 1, now() from generate_series(1, 20000)""")
    start = listings.apply(1, "bump").history_id
    listings.apply(1, *["bump"] * 10)
    db.run("analyze weir_private.history")
    for before in ("null", start - 10000):
        assert pages(db, f"select * from weir.subject_history('listing', '1', {before})") < 40
    assert listings.call("check_rollback", 1, to_history_id=start).ok
    assert pages(db, f"select weir.check_rollback('listing', '1', to_history_id => {start})") < 300


def test_truncating_a_partition_is_linear_in_the_others(db):
    db.run("""
        create table listings (id bigint primary key, status text, deleted_at timestamptz)
          partition by range (id);
        create table few partition of listings for values from (0) to (10);
        create table many partition of listings default""")
    Listings(db).define()
    db.run("insert into listings (id) select generate_series(1, 2000)")
    db.run("""
        analyze listings, weir_private.records;
        load 'auto_explain';
        set auto_explain.log_nested_statements = on; set auto_explain.log_analyze = on;
        set auto_explain.log_format = json; set auto_explain.log_level = notice""")
    plans = []
    db.add_notice_handler(lambda notice: plans.append(notice.message_primary.split("plan:", 1)[1]))
    db.run("set auto_explain.log_min_duration = 0; truncate few; reset all")
    assert 2000 < sum(rows_handled(json.loads(plan)["Plan"]) for plan in plans) < 30 * 2000
    assert db.value("select count(*) from weir.subjects") == 1991
