"""The transfers of orders neither made nor lost credit. Each query counts violations."""

CHECKS = {
    "each escrow holds the price of a paid order, and else nothing": """
        select count(*) from orders
        where weir.credit_balance('escrow:' || id) <> case status when 'paid' then total else 0 end
    """,
    "traders and escrows together have what they were given": """
        select (sum(amount) <> sum(amount) filter (where kind = 'add'))::integer
        from weir.credit_entries where owner like 'trader:%' or owner like 'escrow:%'""",
}
