"""The ledger keeps every limit on credit. Each query counts violations."""

# A refund counts in the period of the entry that it gives back.
_SPENDING = """
    select e.owner, e.entry_id, -e.amount as spent,
           coalesce(paid.created_at, e.created_at) as paid_at,
           coalesce(paid.spender, e.spender, '{}') as spender
    from weir.credit_entries e
    left join weir.credit_entries paid
      on e.kind = 'refund' and (paid.owner, paid.entry_id) = (e.owner, e.refers_to)
    where e.kind in ('deduct', 'capture', 'refund')"""

CHECKS = {
    # Late usage may leave a customer in debt, so those have a check of their own.
    "no balance was ever below zero": """
        select count(*) from (
          select sum(amount) over (partition by owner order by entry_id) from weir.credit_entries
          where owner not like 'customer:%'
        ) running (balance) where balance < 0""",
    "no transfer or atomic batch is there in part": """
        select count(*) from (
          select from weir.credit_entries where metadata ? 'moved'
          group by description having sum(amount) <> 0
        ) unbalanced""",
    "no budget was passed in any period": f"""
        select count(*) from (
          select b.max, sum(spent) over (
            partition by b.owner, b.spender, date_bin(b.every, paid_at, b.anchor - interval '1 day')
            order by entry_id)
          from ({_SPENDING}) s join budgets b
            on b.owner = s.owner and b.spender = s.spender[:cardinality(b.spender)] collate "C"
        ) running (max, used) where used > max""",
    "no organisation spent more than its periods so far had granted": f"""
        select count(*) from (
          select sum(spent) over (partition by owner order by entry_id),
                 amount * (1 + floor(extract(epoch from paid_at - anchor) / 60))
          from ({_SPENDING}) s join plans using (owner) where owner like 'org:%'
        ) running (spent, granted) where spent > granted""",
    "pgweir's own check of what it derives from the ledger passes": """
        select count(*) from weir.verify_credits()""",
}
