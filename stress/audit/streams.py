"""What the web servers delivered is what was billed. Each query counts violations."""

_STREAMS = """
    select delivered, abandoned, reported, coalesce(billed, 0) as billed
    from (select *, 'stream ' || key as description from journal where delivered is not null) j
    left join last_reports using (description)
    left join (
      select description, sum(amount) as billed from (
        select description, -amount as amount from weir.credit_entries where owner like 'viewer:%'
        union all
        select description, amount from weir.unpaid_usage
      ) charged_or_unpaid group by description
    ) bills using (description)"""

CHECKS = {
    # A reader that hangs up cannot know how many of the tokens that it abandons were sent.
    "what was delivered is charged or unpaid": f"""
        select count(*) from ({_STREAMS}) s
        where reported is null and billed not between delivered and delivered + abandoned""",
    # A token is counted just before it is sent.
    "a killed site lost only what followed its last report": f"""
        select count(*) from ({_STREAMS}) s
        where reported is not null and billed not between reported and delivered + abandoned + 1""",
}
