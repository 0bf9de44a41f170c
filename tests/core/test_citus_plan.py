"""What `pgweir distribute` would do with each function. Working that out needs no Citus."""

import pytest

from pgweir import WeirError
from pgweir.schema import MIGRATIONS, distribute


@pytest.fixture
def plan(db):
    db.run("create schema weir_node; set check_function_bodies = off")
    for name in ("originals", "tables", "routing", "plumbing", "plan"):
        db.run((MIGRATIONS.parent / "citus" / f"{name}.sql").read_text())
    db.run("create temp table plan as select * from weir_node.functions")
    return db


def test_every_call_on_one_key_goes_to_its_node(plan):
    """Either the function is sent there, or all the work is in one that it calls."""
    assert plan.column("""
        with recursive sent (name) as (
          select name from plan where route_by is not null and on_workers
          union
          select p.name from plan p join sent on sent.name = any (p.mentions)
          where p.on_workers and not p.names_spread)
        select proname from plan join pg_proc using (oid)
        where name ~ '^weir[.]' and proargnames[1] in ('owner', 'key')
          and name not in (table sent) order by 1""") == [
        "node_of",
        "redact_credits",
        "verify_credits",
    ]


def test_code_that_may_run_on_any_node_takes_a_keys_time_from_now_for(plan):
    """These read this node's clock. Add one only if it decides nothing about a key by that time."""
    assert set(
        plan.column("""
            select proname from plan join pg_proc p using (oid)
            where 'weir_private.now' = any (mentions) and weir_node.key_of(p) is null
              and name in (select unnest(
                weir_node.users_of(array(select name from plan where names_spread))))""")
    ) == {
        *("allowance_now", "budget_now", "ledger_problems"),  # a query on the shard calls them
        *("admit", "take_needs", "extend_admission"),  # the ticket's own time
        *("decide_transition", "decide_rollback", "lock_payers", "on_direct_write"),
        *("begin_closing", "close_books_step", "clock_findings", "store_plan"),  # about no one key
        *("claim_jobs", "finish_jobs", "tidy_up", "check_health", "read_gauges"),
    }


def test_every_credit_and_limit_table_is_spread(plan):
    assert not plan.column("""
        select relname from pg_class
        where relnamespace = 'weir_private'::regnamespace and relkind = 'r'
          and relname ~ '^(credit|budget|rate_b|lease|breakers)'
          and oid not in (select relation from weir_node.spread_tables)""")


def test_a_name_means_one_object(plan):
    """The plan follows names in the text of functions."""
    assert not plan.column("""select name from weir_node.objects where kind <> 'c'
                              group by name having count(*) > 1""")


def test_a_database_without_citus_is_refused(weir_dsn, db):
    with pytest.raises(WeirError, match="has no Citus") as refusal:
        distribute(weir_dsn)
    assert refusal.value.code == "citus_not_ready"
    assert db.value("select to_regnamespace('weir_node')") is None
