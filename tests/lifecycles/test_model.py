"""Random calls, plain writes and clock moves, against a model that keeps whole past selves.

Then random statements that nest, against an audit of what they did to the table.
"""

import random
from collections import Counter
from dataclasses import dataclass, field, replace
from datetime import timedelta

import psycopg
import pytest
from hypothesis import settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from tests.lifecycles.test_nesting import (
    TRIGGERS,
    add_triggers,
    arm,
    call,
    literal,
    nested,
)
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
            if row.deleted:
                return ["deleted"]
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
            if name and row.deleted:
                expected = ["deleted"]
            assert listings.undo(key, system=system) == expected
            if not expected:
                row.stay, row.version = before, row.version + 1

        @rule(key=keys, pick=st.integers(0, 11))
        def try_while_deleted(self, key, pick):
            if row := self.rows.get(key):
                self.update(key, row.user, deleted=True)
                self.transition(key, pick, system=False, anything=False)
                self.rollback(key, system=False)
                self.update(key, row.user, deleted=False)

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


# It fires after every other BEFORE trigger, and so just as the row is written.
AUDIT = """
    create table audit (id serial, subject text, from_state text, to_state text);
    create function audit() returns trigger language plpgsql security definer as $$
    begin
      if new.status is distinct from old.status then
        insert into audit (subject, from_state, to_state) values (new.id, old.status, new.status);
      end if;
      return new;
    end $$;
    create trigger "~~audit" before insert or update on listings
    for each row execute function audit()"""
# Ours, a taken key, and PostgreSQL's own for a row that a nested statement has already written.
REFUSALS = {"WR103", "WR104", "WR105", "23505", "27000"}
FUNDS = 100_000
RESTOCK = """
    delete from listings where deleted_at is not null;
    insert into listings select n, 1, 'draft' from generate_series(1, 4) n
    where n not in (select id from listings)"""


class Scripts:
    """Makes random transactions. Most parts of one are about the same row."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice

    def key(self):
        return self.pick([self.favourite] * 4 + [1, 2, 3, 4])

    def write(self):
        key, user = self.key(), self.pick([1, 1, 2])
        state = self.pick(["draft", "active", "active", "closed", "expired"])
        changes = [
            f"status = '{state}'",
            f"status = '{state}', user_id = {user}",
            f"user_id = {user}",
            "title = 'edited'",
            f"deleted_at = {self.pick(['now()', 'null', 'null', 'null'])}",
        ]
        return self.pick(
            [
                *(f"update listings set {change} where id = {key}" for change in changes),
                f"update listings set {self.pick(changes)}",
                f"insert into listings values ({key}, {user}, 'draft')",
                f"insert into listings values ({key}, {user}, '{state}')",
                f"delete from listings where id = {key}",
            ]
        )

    def expression(self):
        moves = ["publish", "reopen", "close"] * 2 + ["bump", "expire"]
        return self.pick(
            [
                *(call(self.key(), move) for move in moves),
                f"(select ok from weir.try_rollback_transition('listing', '{self.key()}'))",
                f"run({literal(self.write())})",
                f"run({literal(self.write())})",
            ]
        )

    def expressions(self):
        return f"array[{', '.join(self.expression() for _ in range(self.pick([1, 2, 3])))}]"

    def statement(self):
        trigger = self.pick(list(TRIGGERS))
        return self.pick(
            [
                self.write(),
                nested(self.pick(["returning", "cte"]), self.write(), self.expressions()),
                nested(trigger, self.write(), self.expressions()),
                f"select {self.expressions()}",
                f"{arm(trigger, f'select {self.expressions()}')}; select {self.expressions()}",
            ]
        )

    def transaction(self):
        self.favourite = self.pick([1, 2, 3, 4])
        return ";\n".join(self.statement() for _ in range(self.pick([1, 1, 2])))


class Auditor:
    """Checks each committed transaction against the audit, and counts the kinds of move."""

    def __init__(self, db, mode):
        self.db, self.mode = db, mode
        self.last_id, self.balance, self.entered, self.kinds = 0, FUNDS, {}, Counter()

    def check(self, hour):
        changes = self.db.rows("""with taken as (delete from audit returning *)
                                  select subject, from_state, to_state from taken order by id""")
        history = self.db.rows(
            "select * from weir.lifecycle_history where history_id > %s order by history_id",
            self.last_id,
        )
        self.last_id = history[-1].history_id if history else self.last_id
        moves = [row for row in history if row.from_state != row.to_state]
        assert Counter(changes) == Counter((m.subject, m.from_state, m.to_state) for m in moves)
        self.kinds.update(move.kind for move in moves)
        self.check_steps(moves)
        self.check_costs(moves)
        self.check_dwell(changes, moves, hour)
        self.check_table()

    def check_steps(self, moves):
        for move in moves:
            if move.kind == "transition":
                sources, target, systems = MOVES[move.transition]
                assert move.from_state in sources and move.to_state == target and False in systems
            elif move.kind == "creation":
                assert move.to_state == "draft"
            else:
                assert move.kind == "rollback" or (move.kind, self.mode) == ("direct_write", "log")

    def check_costs(self, moves):
        self.balance -= sum(m.kind == "transition" and m.to_state == "active" for m in moves)
        self.balance += sum(m.kind == "rollback" and m.from_state == "active" for m in moves)
        assert self.db.call("credit_balance", "shop") == self.balance

    def check_dwell(self, changes, moves, hour):
        """Only a rollback or a logged write may end a stay early, and a rollback resumes one."""
        excused = Counter(
            m.subject for m in moves if m.kind != "transition" and m.from_state == "active"
        )
        resumed = {m.subject for m in moves if m.kind == "rollback" and m.to_state == "active"}
        for subject, from_state, _ in changes:
            if from_state == "active" and hour < self.entered[subject] + DWELL:
                excused[subject] -= 1
                assert excused[subject] >= 0
            self.entered[subject] = -NEVER if subject in resumed else hour

    def check_table(self):
        assert not self.db.rows("""
            select user_id from listings where status = 'active' and deleted_at is null
            group by user_id having count(*) > 1""")
        assert not self.db.rows("""
            select id from listings l
            left join weir_private.records r on r.subject = l.id::text
            where r.state is distinct from l.status""")


@pytest.mark.parametrize("mode", ["refuse", "log"])
def test_nested_statements_keep_every_rule(listings, db, login, weir_clock, mode):
    cost = {"costs": {"amount": 1, "owner": "shop"}, "rollback_within": "1000 years"}
    active = quota(1, "user_id") | {"min_dwell": f"{DWELL}h"}
    listings.define(direct_writes=mode, active=active, publish=cost, reopen=cost)
    db.call("add_credits", "shop", FUNDS)
    add_triggers(db)
    db.run(AUDIT)
    user = login("use")
    db.run(f"grant select, insert, update, delete on listings to {user.info.user}")
    listings.add(1, 2, 3, 4)

    scripts, auditor = Scripts(seed=1), Auditor(db, mode)
    for hour in range(120):
        for script in [RESTOCK, *(scripts.transaction() for _ in range(10))]:
            try:
                user.run(script)
                auditor.check(hour)
            except (psycopg.Error, AssertionError) as error:
                if getattr(error, "sqlstate", None) not in REFUSALS:
                    error.add_note(script)
                    raise
        weir_clock.advance(HOUR)
    assert min(auditor.kinds[kind] for kind in ("creation", "transition", "rollback")) > 10
