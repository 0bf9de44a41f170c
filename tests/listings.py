"""The table and lifecycle that most lifecycle tests start from."""

import copy

TABLE = """
create table listings (
  id bigint primary key, user_id integer, status text, title text, price integer,
  deadline timestamptz, published_at timestamptz, deleted_at timestamptz
)"""

BASE = {
    "name": "listing",
    "table": "public.listings",
    "key": "id",
    "column": "status",
    "soft_delete": "deleted_at",
    "initial": "draft",
    "states": {
        "draft": {},
        "active": {},
        "closed": {},
        "expired": {},
        "archived": {"terminal": True},
    },
    "transitions": {
        "publish": {"from": ["draft"], "to": "active", "run_by": "any"},
        "bump": {"from": ["active"], "to": "active"},
        "close": {"from": ["active"], "to": "closed", "run_by": "any"},
        "reopen": {"from": ["closed", "expired"], "to": "active", "run_by": "any"},
        "expire": {"from": ["active"], "to": "expired", "run_by": "system"},
        "archive": {"from": "*", "to": "archived"},
    },
}


def definition(**rules):
    """The base, with rules added to the state or transition that each keyword names."""
    document = copy.deepcopy(BASE)
    for name, value in rules.items():
        if name in BASE["states"] or name in BASE["transitions"]:
            document["states" if name in BASE["states"] else "transitions"][name] |= value
        else:
            document[name] = value
    return document


def quota(limit, *scope, **options):
    return {"quotas": [{"max": limit, "scope": list(scope), **options}]}


def limit(max_hits, scope="actor", per="1 hour"):
    return {"max_hits": max_hits, "per": per, "scope": scope}


def problems(db):
    return [row.message for row in db.call_rows("check_health") if row.severity == "problem"]


def codes(result):
    return [denial["code"] for denial in result.denials]


class Listings:
    """Calls on the `listing` lifecycle through one connection."""

    def __init__(self, db):
        self.db = db

    def define(self, **rules):
        return self.db.call("define_lifecycle", definition(**rules))

    def add(self, *keys, **columns):
        names = ", ".join(["id", "user_id", *(name for name in columns if name != "user_id")])
        values = [columns.pop("user_id", 1), *columns.values()]
        for key in keys:
            self.db.run(
                f"insert into listings ({names}) values (%s{', %s' * len(values)})", key, *values
            )

    def function(self, name, returns, body, context=True):
        arguments = "l listings, c weir.transition_context" if context else "l listings"
        self.db.run(f"""create or replace function {name}({arguments}) returns {returns}
                        language plpgsql as $$ begin {body}; end $$""")
        return name

    def call(self, function, key, *arguments, **named):
        return self.db.call(function, "listing", str(key), *arguments, **named)

    def apply(self, key, *transitions, **options):
        return [self.call("apply_transition", key, name, **options) for name in transitions][-1]

    def attempt(self, key, transition, **options):
        """The codes of the denials, which the dry run must have foretold."""
        foretold = self.call("check_transition", key, transition, **options)
        result = self.call("try_apply_transition", key, transition, **options)
        assert (foretold.denials, foretold.retry_at) == (result.denials, result.retry_at)
        assert result.ok == (not result.denials)
        return codes(result)

    def undo(self, key, **options):
        foretold = self.call("check_rollback", key, **options)
        result = self.call("try_rollback_transition", key, **options)
        assert foretold.denials == result.denials
        return codes(result)

    def status(self, key):
        return self.call("subject_status", key)

    def states(self):
        return self.db.column("select status from listings order by id")

    def kinds(self, key):
        query = "select kind from weir.lifecycle_history where subject = %s order by history_id"
        return self.db.column(query, str(key))

    def sweep(self):
        self.db.run("call weir.sweep()")
