"""Budgets, which keep no count: each question goes through all the spends again."""

from dataclasses import dataclass

from tests.credits.model.periods import Calendar, period


@dataclass(frozen=True)
class Budget:
    max: int
    calendar: Calendar
    each: str = ""  # in a plan


def is_for(each, path):
    """Whether a plan's limit for `each` gives this path one of its own."""
    return bool(path) and path[-1].startswith(each) if each else not path


def prefixes(spender):
    return [spender[:length] for length in range(len(spender) + 1)]


class Budgets:
    """A budget's key is its path and its `every`."""

    def __init__(self, wallet):
        self.wallet = wallet
        self.own = {}
        self.planned = ()
        self.forgotten = {}  # key -> how many spends there were when it was cleared

    def of(self, spender):
        """The budgets that a spender meets, outermost first."""
        paths = prefixes(spender)
        found = {
            (path, budget.calendar.every): budget
            for budget in self.planned
            for path in paths
            if is_for(budget.each, path)
        }
        found |= {key: budget for key, budget in self.own.items() if key[0] in paths}
        return dict(sorted(found.items()))

    def calendar_of(self, key):
        budget = self.of(key[0]).get(key)
        return budget and budget.calendar

    def used(self, key):
        path, (start, end) = key[0], period(self.calendar_of(key), self.wallet.now)
        return sum(
            len(spend.paid_by)
            for spend in self.wallet.spends[self.forgotten.get(key, 0) :]
            if start <= spend.counts_at < end and spend.spender[: len(path)] == path
        )

    def rooms(self, spender):
        return {
            key: budget.max - self.used(key) - self.wallet.held(key[0])
            for key, budget in self.of(spender).items()
        }

    def in_the_way(self, amount, spender):
        return [key for key, room in self.rooms(spender).items() if room < amount]

    def clear(self, key):
        self.forgotten[key] = len(self.wallet.spends)

    def remove(self, key):
        del self.own[key]
        self.forgotten.pop(key, None)
