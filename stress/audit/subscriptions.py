"""Customers are on the right plan, and kept to its terms. Each query counts violations."""

from stress.world import TIERS

CHECKS = {
    "each subscription is that of its newest event": f"""
        select count(*) from (
          select limit_key, max(happened_at) from journal
          where outcome = 'accepted' and happened_at is not null group by 1
        ) told (owner, newest) left join weir.subscriptions using (owner)
        where as_of < newest
          or plan is distinct from 'tier_' || to_char(as_of, 'US')::integer % {TIERS}""",
    "no event was applied twice, or after a newer one": """
        select count(*) from (
          select as_of <= lag(as_of) over (partition by owner order by change_id)
          from weir.subscription_changes
        ) changes (is_stale) where is_stale""",
    "each subscriber has the allowance of its plan": """
        select count(*) from weir.subscriptions join tiers t using (plan)
        left join weir.credit_allowances a using (owner)
        where (a.amount, a.overage_max) is distinct from (t.amount, t.overage_max)""",
    "overage never passed the maximum of the plan in force": """
        select count(*) from (
          select owner, entry_id, amount, sum(amount) over (
            partition by owner, date_trunc('minute', created_at) order by entry_id) as overage
          from weir.credit_entries where kind = 'overage'
        ) e where amount > 0 and overage > coalesce((
          select overage_max from weir_private.subscription_changes c join tiers using (plan)
          where c.owner = e.owner and change_id < entry_id order by change_id desc limit 1), 0)""",
    "no spend but late usage ran up a debt": """
        select count(*) from (
          select *, sum(amount) over ledger as balance,
                 case when lag(kind) over ledger = 'overage' then lag(amount) over ledger end
                   as overage
          from weir.credit_entries where owner like 'customer:%'
          window ledger as (partition by owner order by entry_id)
        ) e where kind = 'deduct' and occurred_at is null
          and balance < 0 and amount + coalesce(overage, 0) < 0""",
    "closed books never changed": """
        select count(*) from closed_books where digest <> digest_of_books(since, until)""",
}
