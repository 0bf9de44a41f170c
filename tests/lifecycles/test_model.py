"""Random calls, plain writes and clock moves, against a model that keeps whole past selves."""

from dataclasses import dataclass, field, replace
from datetime import timedelta

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from tests.listings import quota
from tests.support import raises

HOUR = timedelta(hours=1)
NEVER = float("inf")
QUOTA, TTL, DWELL, SEAL, COOLDOWN, REOPENS = 2, 5, 1, 3, 2, 2
RULES = {
    "active": quota(QUOTA, "user_id")
    | {"ttl": f"{TTL}h", "expires_via": "expire", "min_dwell": f"{DWELL}h"},
    "closed": {"sealed_after": f"{SEAL}h"},
    "close": {"ignores": ["freeze", "min_dwell"]},
    "bump": {"cooldown": f"{COOLDOWN}h", "ignores": ["min_dwell"]},
    "reopen": {"max_occurrences": REOPENS, "cooldown": f"{COOLDOWN}h"},
    "archive": {"irreversible": True, "ignores": ["seal"]},
}
MOVES = {
    "publish": ({"draft"}, "active", {False, True}),
    "bump": ({"active"}, "active", {False}),
    "close": ({"active"}, "closed", {False, True}),
    "reopen": ({"closed", "expired"}, "active", {False, True}),
    "expire": ({"active"}, "expired", {True}),
    "archive": ({"draft", "active", "closed", "expired"}, "archived", {False}),
}
keys = st.integers(1, 4)
users = st.sampled_from([1, 1, 2])
rarely = st.sampled_from([False] * 4 + [True])


@dataclass(frozen=True)
class Stay:
    state: str
    since: int
    runs: tuple = ()  # (transition, hour)
    came_by: str | None = None  # None if that cannot be undone
    before: "Stay | None" = None


@dataclass
class Row:
    user: int
    stay: Stay
    deleted: bool = False
    frozen_until: float = field(default=-1)
    version: int = 0


def failing(**conditions):
    return [code for code, fails in conditions.items() if fails]


def test_lifecycles_agree_with_the_model(listings, db, weir_clock):
    listings.define(**RULES)

    class Market(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            db.run("delete from listings")
            self.rows, self.now, self.start = {}, 0, weir_clock.now()
            for key in range(1, 5):
                self.insert_or_delete(key, 1, "draft")

        def is_full(self, user, but):
            others = [row for key, row in self.rows.items() if key != but and not row.deleted]
            return sum(row.user == user and row.stay.state == "active" for row in others) >= QUOTA

        def obstacles(self, key, name, system, ignores):
            row = self.rows[key]
            return failing(
                frozen=self.now < row.frozen_until and name != "close",
                sealed=row.stay.state == "closed"
                and self.now >= row.stay.since + SEAL
                and not ignores,
                system_only=system not in MOVES[name][2] and not system,
                system_not_allowed=system not in MOVES[name][2] and system,
            )

        def move(self, row, name, came_by):
            old, target = row.stay, MOVES[name][1]
            since = old.since if target == old.state else self.now
            row.stay = Stay(target, since, (*old.runs, (name, self.now)), came_by, old)
            row.version += 1

        def denials(self, key, name, system):
            if not (row := self.rows.get(key)):
                return ["unknown_subject"]
            state, times = row.stay.state, [at for run, at in row.stay.runs if run == name]
            if state not in MOVES[name][0]:
                return ["terminal_state" if state == "archived" else "not_from_current_state"]
            return self.obstacles(key, name, system, name == "archive") + failing(
                min_dwell_not_reached=not system
                and name in ("expire", "archive")
                and state == "active"
                and self.now < row.stay.since + DWELL,
                cooldown_active=not system
                and name in ("bump", "reopen")
                and times
                and self.now < times[-1] + COOLDOWN,
                max_occurrences_reached=name == "reopen" and len(times) >= REOPENS,
                quota_exceeded=name in ("publish", "reopen") and self.is_full(row.user, key),
            )

        @rule(key=keys, pick=st.integers(0, 11), system=rarely, anything=rarely)
        def transition(self, key, pick, system, anything):
            state = self.rows[key].stay.state if key in self.rows else None
            likely = [name for name in MOVES if state in MOVES[name][0] and name != "archive"]
            names = list(MOVES) if anything or not likely else likely
            name = names[pick % len(names)]
            expected = self.denials(key, name, system)
            assert listings.attempt(key, name, system=system) == expected
            if not expected:
                self.move(self.rows[key], name, name)

        @rule(key=keys, system=rarely)
        def rollback(self, key, system):
            if not (row := self.rows.get(key)):
                return
            name, before = row.stay.came_by, row.stay.before
            expected = ["not_a_transition"]
            if name:
                enters = before.state == "active" != row.stay.state
                expected = self.obstacles(key, name, system, False) + failing(
                    irreversible=name == "archive",
                    quota_exceeded=enters and self.is_full(row.user, key),
                )
            assert listings.undo(key, system=system) == expected
            if not expected:
                row.stay, row.version = before, row.version + 1

        @rule(key=keys, hours=st.sampled_from([0, 0, 1, 3, NEVER]))
        def freeze(self, key, hours):
            if row := self.rows.get(key):
                if hours:
                    until = None if hours == NEVER else weir_clock.now() + hours * HOUR
                    listings.call("freeze_subject", key, until)
                else:
                    assert listings.call("unfreeze_subject", key) == (self.now < row.frozen_until)
                row.frozen_until = self.now + hours

        @rule(key=keys, user=users, state=st.sampled_from(["draft", "active"]))
        def insert_or_delete(self, key, user, state):
            if self.rows.pop(key, None):
                db.run("delete from listings where id = %s", key)
            if state == "active" and self.is_full(user, key):
                with raises("WR104"):
                    listings.add(key, user_id=user, status=state)
            else:
                listings.add(key, user_id=user, status=state)
                self.rows[key] = Row(user, Stay(state, self.now))

        @rule(key=keys, user=users, deleted=rarely)
        def update(self, key, user, deleted):
            if not (row := self.rows.get(key)):
                return
            write = "update listings set user_id = %s, deleted_at = %s where id = %s"
            arguments = user, self.start if deleted else None, key
            enters = (
                row.stay.state == "active" and not deleted and (row.deleted or row.user != user)
            )
            if enters and self.is_full(user, key):
                with raises("WR104"):
                    db.run(write, *arguments)
            else:
                db.run(write, *arguments)
                self.rows[key] = replace(row, user=user, deleted=deleted)

        @rule(hours=st.integers(1, 3), sweeps=st.booleans())
        def time_passes(self, hours, sweeps):
            self.now += hours
            weir_clock.advance(hours * HOUR)
            if sweeps:
                listings.sweep()
                for row in self.rows.values():
                    is_due = row.stay.state == "active" and self.now >= row.stay.since + TTL
                    if is_due and not row.deleted and self.now >= row.frozen_until:
                        self.move(row, "expire", None)

        @invariant()
        def they_agree(self):
            for key, row in self.rows.items():
                status, since = listings.status(key), self.start + row.stay.since * HOUR
                assert status[:4] == (
                    row.stay.state,
                    since,
                    row.version,
                    self.now < row.frozen_until,
                )
                assert status.expires_at == (
                    since + TTL * HOUR if status.state == "active" else None
                )

    options = {"max_examples": 50, "stateful_step_count": 60, "derandomize": True}
    run_state_machine_as_test(Market, settings=settings(deadline=None, database=None, **options))
