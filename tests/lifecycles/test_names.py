"""No name that a user gives to anything changes a result, even one that our own SQL uses."""

import re
from dataclasses import dataclass, fields
from datetime import timedelta

import pytest

from tests.support import ROOT, raises

DAY = timedelta(days=1)
PLPGSQL_WORDS = """
    all begin by case declare else end execute for foreach from if in into loop not null or strict
    then to using when while found new old excluded sqlstate sqlerrm tg_op tg_when tg_relid"""
AWKWARD = ["Mixed Case", 'a"b', "a'b", "a\\b", "a.b", "%s", "%1$I", "$$", "$1", "a\nb", "é", "*"]
UNAVAILABLE = {"ctid", "xmin", "xmax", "tableoid", "public", "weir", "weir_private", "weir_caller"}
TYPE = r"(?:weir\w*\.|pg_catalog\.|(?:text|record|boolean|bigint|integer|jsonb|timestamptz|name)\b)"
ALIAS = r"(?:\bas|\)|\b(?:from|join|update) [\w.%$]+|%\d?\$?s) ([a-z_]\w*)\b(?![.'])"
QUALIFIER = r"\b([a-z_]\w*)\.[a-z_%*]"
VARIABLE = rf"\b([a-z_]\w*) {TYPE}"


def gathered(pattern, files="**/*.sql"):
    paths = (ROOT / "sql" / "lifecycles").glob(files)
    source = re.sub(r"--.*|(?s:comment on .*?';)", "", "".join(p.read_text() for p in paths))
    names = {name for name in re.findall(pattern, source) if not name.startswith("pg_")}
    return names - UNAVAILABLE


ALIASES = gathered(ALIAS) | gathered(QUALIFIER)
EVERY_NAME = sorted({*ALIASES, *gathered(VARIABLE), *PLPGSQL_WORDS.split(), *AWKWARD})
GENERATED = gathered(VARIABLE, "generated/*.sql") | gathered(QUALIFIER, "generated/*.sql")
# These stand right beside the user's names in generated statements.
CLOSEST = sorted(
    {name for name in ALIASES if len(name) == 1} | {"new", "old", "subject", "state", "row", "by"}
)


def quoted(name):
    return '"' + name.replace('"', '""') + '"'


@dataclass
class Names:
    key: str = "Key"
    state: str = "State"
    deleted: str = "Deleted"
    ends: str = "Ends"
    price: str = "Price"
    scope: tuple = ("Scope",)
    stamps: tuple = ("Stamp",)
    snapshots: tuple = ("Snapshot",)
    schema: str = "Schema"
    table: str = "Table"
    function: str = "Function"
    trigger: str = "Trigger"


class Shop:
    """A table and a lifecycle with these names, and a use of every feature that reads the row."""

    def __init__(self, db, clock, names):
        self.db, self.clock, self.names = db, clock, names
        self.table = f"{quoted(names.schema)}.{quoted(names.table)}"
        self.function = f"{quoted(names.schema)}.{quoted(names.function)}"
        self.key = quoted(names.key)

    def create(self):
        n = self.names
        columns = {n.key: "bigint primary key", n.state: "text", n.deleted: "boolean"}
        columns |= {n.ends: "timestamptz", n.price: "integer default 2"}
        columns |= dict.fromkeys([*n.scope, *n.snapshots], "integer default 1")
        columns |= dict.fromkeys(n.stamps, "timestamptz")
        self.db.run(f"""
            create schema {quoted(n.schema)};
            create table {self.table} (
              {", ".join(f"{quoted(name)} {kind}" for name, kind in columns.items())});
            insert into {self.table} ({self.key}) values (1), (2);
            create function {self.function}({self.table}) returns integer language sql return 1;
            create function {self.function}({self.table}, weir.transition_context) returns boolean
              language sql return ($1).{quoted(n.price)} = 2;
            create function {self.function}() returns trigger language plpgsql as
              'begin return new; end';
            create trigger {quoted(n.trigger)} before insert or update on {self.table}
              for each row execute function {self.function}();
            create trigger {quoted("!" + n.trigger)} after insert or update on {self.table}
              for each row execute function {self.function}()""")

    def define(self):
        n = self.names
        active = {
            "quotas": [{"max": {"function": self.function}, "scope": n.scope, "name": "places"}],
            "stamps": n.stamps,
            "ttl": {"column": n.ends},
            "expires_via": "close",
        }
        publish = {
            "guards": [self.function],
            "handler": self.function,
            "compensation": self.function,
            "snapshots": n.snapshots,
            "costs": {"amount": {"column": n.price}, "owner": {"column": n.key, "prefix": "u"}},
        }
        definition = {
            "name": "shop",
            "table": self.table,
            "key": n.key,
            "column": n.state,
            "soft_delete": n.deleted,
            "initial": "draft",
            "insert_states": ["draft", "active"],
            "states": {"draft": {}, "active": active, "closed": {}},
            "transitions": {
                "publish": {"from": ["draft"], "to": "active", **publish},
                "close": {"from": ["active"], "to": "closed", "run_by": "any"},
            },
        }
        self.db.call("define_lifecycle", definition)

    def values(self, key, columns):
        """The distinct values of these columns."""
        row = self.db.value(
            f'select to_jsonb("R".*) from {self.table} "R" where {self.key} = {key}'
        )
        return {row[column] for column in columns}

    def set(self, key, column, value):
        self.db.run(f"update {self.table} set {quoted(column)} = {value} where {self.key} = {key}")

    def insert(self, key, state):
        columns = f"{self.key}, {quoted(self.names.state)}"
        self.db.run(f"insert into {self.table} ({columns}) values ({key}, {state})")

    def move_and_roll_back(self):
        n, db = self.names, self.db
        db.call("add_credits", "u1", 2)
        db.call("apply_transition", "shop", "1", "publish", changes=dict.fromkeys(n.snapshots, 5))
        assert self.values(1, n.snapshots) == {5} and None not in self.values(1, n.stamps)
        assert db.call("credit_balance", "u1") == 0
        full, _unpaid = db.call("try_apply_transition", "shop", "2", "publish").denials
        assert full["scope"] == dict.fromkeys(n.scope, 1)
        db.call("rollback_transition", "shop", "1")
        assert self.values(1, n.snapshots) == {1} and self.values(1, n.stamps) == {None}
        assert self.values(1, [n.state]) == {"draft"}
        changes = {n.ends: (self.clock.now() + DAY).isoformat()}
        db.call("apply_transition", "shop", "1", "publish", changes=changes)

    def write_plainly(self):
        n = self.names
        with raises("WR103", "direct_state_write"):
            self.set(2, n.state, "'closed'")
        with raises("WR104", "quota_exceeded"):
            self.insert(3, "'active'")
        self.set(1, n.scope[0], "null")
        self.insert(3, "'active'")
        self.insert(4, "null")
        with raises("WR104", "quota_exceeded"):
            self.set(1, n.scope[0], 1)
        self.set(3, n.deleted, "true")
        self.set(1, n.scope[0], 1)
        with raises("WR104", "quota_exceeded"):
            self.set(3, n.deleted, "false")
        self.db.run(f"delete from {self.table} where {self.key} = 3")

    def report_and_expire(self):
        n, db = self.names, self.db
        usage = db.rows("select scope, used, max from weir.quota_usage")
        assert usage == [(dict.fromkeys(n.scope, 1), 1, 1)]
        assert db.call("adopt_subjects", "shop")[1:] == (3, 1)
        self.clock.advance(DAY)
        db.run("call weir.sweep()")
        assert self.values(1, [n.state]) == {"closed"} and self.values(4, [n.state]) == {"draft"}

    def drop(self):
        self.db.run(f"truncate {self.table}")
        self.db.call("drop_lifecycle", "shop")
        self.db.run(f"drop schema {quoted(self.names.schema)} cascade")


def exercise(db, clock, names):
    shop = Shop(db, clock, names)
    try:
        shop.create()
        shop.define()
        shop.move_and_roll_back()
        shop.write_plainly()
        shop.report_and_expire()
        shop.drop()
    except Exception as error:
        error.add_note(str(names))
        raise


def in_every_role(names):
    roles = fields(Names)
    return Names(
        *((name,) if role.type is tuple else name for role, name in zip(roles, names, strict=False))
    )


def test_the_names_are_gathered():
    assert {"t", "subject", "lifecycle", "v_record", "new_rows"} <= set(EVERY_NAME)


@pytest.mark.parametrize(("role", "size"), [("scope", 100), ("stamps", 800), ("snapshots", 800)])
def test_every_name_in_a_list_of_columns(db, weir_clock, role, size):
    for start in range(0, len(EVERY_NAME), size):
        exercise(db, weir_clock, Names(**{role: tuple(EVERY_NAME[start : start + size])}))


@pytest.mark.thorough
@pytest.mark.parametrize("names", [CLOSEST, AWKWARD], ids=["closest", "awkward"])
def test_each_of_these_names_in_each_role(db, weir_clock, names):
    for start in range(len(names)):
        exercise(db, weir_clock, in_every_role((names * 2)[start:]))


def test_each_of_these_names_in_one_role(db, weir_clock):
    """Only one column can be the key or the state, so this takes the likeliest names."""
    size, names = len(fields(Names)), sorted({*GENERATED, *PLPGSQL_WORDS.split()})
    for start in range(0, len(names), size):
        exercise(db, weir_clock, in_every_role(names[start : start + size]))
