"""A deduction touches as few pages however many grants, budgets or idle periods its owner has."""

from datetime import timedelta

import pytest

from tests.performance.test_buffers import pages  # noqa: F401

DEDUCT = "select weir.deduct_credits('u', 1, spender => '{team,1}')"
BATCH = """select weir.modify_credits_batch(jsonb_agg(jsonb_build_object(
             'owner', 'u', 'amount', -1, 'spender', array['team', n::text])))
           from generate_series(1, 10) n"""
BALANCE = "select weir.credit_balance('u')"

# Copying rows is much quicker than 10,000 calls, and a deduction sees no difference.
GRANTS = """insert into weir_private.credit_grants (owner, grant_id, bucket, expires_at, remaining)
            select 'u', -n, 'default', now() + interval '1 year', 1000
            from generate_series(1, 10000) n"""
BUDGETS = """insert into weir_private.credit_budgets (
               owner, bucket, path, spender, every, months, anchor, time_zone, period_end, max,
               used, from_plan)
             select owner, bucket, weir_private.path_of(key), key, every, months, anchor, time_zone,
                    period_end, max, used, from_plan
             from weir_private.credit_budgets,
                  (select array['team', n::text] from generate_series(11, 10000) n) keys (key)
             where spender = '{team}'"""


@pytest.fixture
def costs(db, weir_clock, pages):  # noqa: F811
    db.call("set_allowance", "u", 1000, "1 day", rollover_max=1000)
    for spender in [[], ["team"]] + [["team", str(number)] for number in range(1, 11)]:
        db.call("set_budget", "u", spender, 1000)
    return lambda: [pages(statement) for statement in (DEDUCT, BATCH, BALANCE)]


def assert_flat(before, after):
    """Deeper indexes may double the pages. A scan would add hundreds."""
    assert all(large <= 2 * small + 10 for small, large in zip(before, after, strict=True))


@pytest.mark.parametrize("growth", [GRANTS, BUDGETS], ids=["grants", "budgets"])
def test_ten_thousand_under_one_owner(db, costs, growth):
    before = costs()
    db.run(growth)
    assert_flat(before, costs())


def test_three_years_of_idle_days(db, weir_clock, costs):
    def steps():
        return db.value("select count(*) from weir_private.unrecorded_steps('u')")

    weir_clock.advance(timedelta(days=3))
    before = costs(), steps()
    weir_clock.advance(timedelta(days=3 * 365))
    assert_flat(before[0], costs())
    assert steps() == before[1]
