"""What must hold after every move: the ledger agrees with the model, and its past stays."""

from collections import Counter
from itertools import accumulate
from zoneinfo import ZoneInfo

from tests.credits.model.credit_moves import NOTE
from tests.credits.model.periods import BERLIN, DAY, period

OWN_BUCKET = "and bucket = 'default'"
SPENDERS = [(), ("team:1",), ("team:1", "key:1"), ("team:1", "key:2"), ("team:2", "key:1")]


class Audit:
    """Watches one owner."""

    def __init__(self, db, customer):
        self.db, self.customer = db, customer
        self.owner, self.wallet = customer.owner, customer.wallet
        self.since = self.wallet.now - 50 * DAY  # before any late usage
        self.entries, self.seen_at = [], self.wallet.now
        self.closed = {}  # until -> the reports before it

    def select(self, columns, view, rest=""):
        query = f"select {columns} from weir.{view} where owner = %s {rest}"
        return self.db.rows(query, self.owner)

    def after_a_move(self):
        self.check_entries()
        self.check_balances(self.wallet.past[-6:])
        self.check_statement()
        self.check_grants()
        self.check_allowance()
        self.check_budgets()
        self.check_subscription()
        self.check_tickets()
        self.check_movements()
        self.check_usage()
        self.check_closed(list(self.closed)[-1:])

    def at_the_end(self):
        self.after_a_move()
        self.check_balances(self.wallet.past)
        self.check_closed(self.closed)
        assert self.db.call_rows("verify_credits", self.owner) == []

    def check_entries(self):
        """Rows only come, and none for an earlier time, so no past balance can have changed."""
        entries = self.select("*", "credit_entries", "order by entry_id")
        assert entries[: len(self.entries)] == self.entries
        times = [entry.created_at for entry in entries[len(self.entries) :]]
        assert sorted(times := [self.seen_at, *times, self.wallet.now]) == times
        self.entries, self.seen_at = entries, self.wallet.now
        assert sum(entry.amount for entry in self.own_entries()) == self.wallet.balance()

    def own_entries(self):
        return [entry for entry in self.entries if entry.bucket == "default"]

    def check_balances(self, past):
        query = """
            select weir.credit_balance(%s), weir.credit_available(%s), array(
              select weir.credit_balance(%s, as_of => at) from unnest(%s::timestamptz[]) at)"""
        found = self.db.row(query, *[self.owner] * 3, [at for at, _ in past])
        balances = [balance for _, balance in past]
        assert found == (self.wallet.balance(), self.wallet.available(), balances)

    def check_statement(self):
        lines = self.db.call_rows("credit_statement", self.owner, max_entries=10, newest_first=True)
        balances = accumulate(entry.amount for entry in self.own_entries())
        assert [(x.entry_id, x.amount, x.created_at, x.balance) for x in reversed(lines)] == [
            (entry.entry_id, entry.amount, entry.created_at, balance)
            for entry, balance in zip(self.own_entries(), balances, strict=True)
        ][-10:]

    def check_grants(self):
        wallet = self.wallet
        rows = self.select("*", "credit_grants", f"{OWN_BUCKET} order by entry_id")
        added = [row for row in rows if row.description == NOTE]
        started = [row.remaining for row in added if row.starts_at <= wallet.now]
        assert started == [wallet.left_of(addition) for addition in wallet.additions]
        waiting = [row.amount for row in added if row.starts_at > wallet.now]
        assert waiting == [addition.size for addition in wallet.scheduled]
        of_allowances = sum(grant.left for grant in wallet.grants if grant.category == "allowance")
        assert sum(row.remaining for row in rows if not row.description) == of_allowances

    def check_allowance(self):
        rows = [row._asdict() for row in self.select("*", "credit_allowances", OWN_BUCKET)]
        allowance = self.wallet.allowance
        assert len(rows) == bool(allowance and allowance.is_listed())
        for row in rows:
            assert row == row | {
                "amount": allowance.terms.amount,
                "next_amount": 0 if allowance.cancelled else allowance.next_terms.amount,
                "period_start": allowance.grant.since,
                "period_end": allowance.grant.expires,
                "used": allowance.used(),
                "remaining": allowance.grant.left,
                "rollover": allowance.rollover,
                "rollover_max": allowance.terms.rollover_max,
                "overage": allowance.overage(),
                "overage_max": allowance.terms.overage_max,
                "from_plan": allowance.from_plan,
            }

    def check_budgets(self):
        """A plan's budget for each spender may be missing from the view while it is unused."""
        budgets = self.customer.budgets
        columns = "spender, replace(every::text, 'mon', 'month'), max, used, held, period_end"
        rows = self.select(columns, "credit_budgets")
        found = {(tuple(row[0]), row[1]): row[2:] for row in rows}
        assert found == {
            key: (budget.max, used, self.wallet.held(key[0]), end)
            for spender in SPENDERS
            for key, budget in budgets.of(spender).items()
            for used, (_, end) in [(budgets.used(key), period(budget.calendar, self.wallet.now))]
            if used or key in found or not budget.each
        }

    def check_subscription(self):
        subscription = self.customer.subscription
        plan, following = subscription.in_force(), subscription.plan
        change = following and following.name, subscription.starts
        expected = [(plan.name, *((None, None) if following is plan else change))] if plan else []
        assert self.select("plan, next_plan, changes_at", "subscriptions") == expected

    def check_tickets(self):
        tickets = self.customer.tickets
        if not tickets.all:
            return
        query = """
            select (select hits as rpm from weir.rate_limits where key = %s || '/rpm'),
                   (select hits as tpm from weir.rate_limits where key = %s || '/tpm'),
                   (select count(*) from weir.leases where key = %s || '/streams'),
                   array(select amount from weir.unpaid_usage where owner = %s order by hold_id)"""
        assert self.db.row(query, *[self.owner] * 4) == (
            tickets.counted(("rpm", ())) or None,
            tickets.counted(("tpm", ())) or None,
            tickets.taken(("streams", ())),
            [ticket.unpaid for ticket in tickets.all if ticket.unpaid],
        )

    def movements(self, since, until):
        return self.db.call_rows("credit_movements", since, until, owner=self.owner)

    def check_movements(self):
        """Idle periods write no lines, so allowances and expiries are checked only by the sum."""
        *lines, closing = self.movements(self.since, self.wallet.now + DAY)
        assert sum(line.amount for line in lines) == closing.amount == self.wallet.balance()
        kept = [line for line in lines if line.movement not in ("allowances", "expired")]
        assert Counter({line[:2]: line.amount for line in kept}) == self.wallet.movements

    def usage(self, until=None):
        return self.db.call_rows("credit_usage", self.owner, self.since, until, time_zone=BERLIN)

    def check_usage(self):
        zone, expected = ZoneInfo(BERLIN), Counter()
        for at, amount in self.wallet.usage:
            expected[at.astimezone(zone).date()] += amount
        days = {line.period_start.astimezone(zone).date(): line.amount for line in self.usage()}
        assert Counter(days) == expected

    def reports_before(self, until):
        """The movements are those since the closing before, so they have an opening balance."""
        since = max([self.since, *(earlier for earlier in self.closed if earlier < until)])
        return self.usage(until), self.movements(since, until)

    def close(self, until):
        self.closed[until] = _, (*lines, closing) = self.reports_before(until)
        assert sum(line.amount for line in lines) == closing.amount

    def check_closed(self, closings):
        for until in closings:
            assert self.reports_before(until) == self.closed[until]
