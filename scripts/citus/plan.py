"""Which functions go to the workers, which route themselves, and which each shard has a copy of."""

from collections.abc import Iterable, Mapping
from functools import cached_property

from scripts.citus import lexer
from scripts.citus.catalog import Function, Relation

_TICKETS = "weir_private.ticket"
_OF_MANY_OWNERS = {"weir.verify_credits", "weir.credit_movements"}
_NEEDED_ON_WORKERS = {
    "weir.format_duration",  # for queries on the views
    *("weir.node_of", "weir.list_shards", "weir.schema_version", "weir_private.reject_old_call"),
    *("weir_node.forward", "weir_node.is_elsewhere", "weir_node.copied_shard", "weir_node.survey"),
}
LIKELY_KEYS = {
    "weir_private.admit": "(request #>> '{credits,owner}')",
    "weir_private.settle_admission": "left(ticket, 32)",
    "weir.report_usage": "left(ticket, 32)",
    "weir.extend_admission": "left(ticket, 32)",
}
"""Functions of several keys, which mostly share a shard. Each runs in the copy of this key's shard
if that is on its node, and is never forwarded."""


class Plan:
    """`spread` has each table that leaves the coordinator, with the column that it is spread by."""

    def __init__(
        self,
        functions: Mapping[str, Function],
        relations: Mapping[str, Relation],
        spread: Mapping[str, str | None],
    ) -> None:
        self.functions, self.relations, self.spread = functions, relations, spread
        self.sharded = {table for table, column in spread.items() if column}
        self._uses: dict[str, set[str]] = {}
        for found in (functions, relations):  # A view and a function may have one name.
            for name, each in found.items():
                self._uses[name] = self._uses.get(name, set()) | each.mentions
        self.views = self._views_of(set(spread))

    def _views_of(self, tables: set[str]) -> set[str]:
        views = {r.name for r in self.relations.values() if r.kind == "v" and r.mentions & tables}
        return views if views <= tables else self._views_of(tables | views) | views

    def users_of(self, names: Iterable[str]) -> set[str]:
        """These, and all that use them, however indirectly, but for the code of weir_node."""
        found = set(names)
        ours = {
            name: used for name, used in self._uses.items() if not name.startswith("weir_node.")
        }
        while more := {name for name, used in ours.items() if used & found} - found:
            found |= more
        return found

    def _used_by(self, names: Iterable[str], excepted: set[str]) -> set[str]:
        found = set(names)
        while more := {used for n in found for used in self._uses.get(n, ())} - found - excepted:
            found |= more
        return found

    def _reaching(self, tables: set[str]) -> set[str]:
        """The functions that can run on a worker, and that lead to one of these tables."""
        viewed = self._views_of(tables)
        direct = {
            f.name
            for f in self.functions.values()
            if f.queries & (tables | viewed) and not f.name.startswith("weir_node.")
        }
        return self.users_of(direct | viewed) & self.functions.keys() - self._need_coordinator

    @cached_property
    def _need_coordinator(self) -> set[str]:
        """Each node has its own `redacting`."""
        tables = {r.name for r in self.relations.values() if r.kind == "r"}
        local = {name for name in tables if name.startswith("weir_private.")} - self.spread.keys()
        return self.users_of(local - {"weir_private.redacting"})

    @cached_property
    def on_workers(self) -> set[str]:
        """Also what the coordinator's own queries of spread tables use: Citus sends those on."""
        planned = [f for f in self.functions.values() if self.is_planned_by_citus(f)]
        wanted = self._reaching(set(self.spread)) | _NEEDED_ON_WORKERS | {"weir_private.now_for"}
        wanted |= {name for f in planned for name in f.mentions} - self._need_coordinator
        return self._used_by(wanted, excepted=self._need_coordinator)

    def is_planned_by_citus(self, function: Function) -> bool:
        """Whether its own statements use a table that has left the coordinator."""
        return bool(function.queries & (self.spread.keys() | self.views))

    def key_of(self, function: Function) -> str | None:
        """How it gets at the one key that it works on: a parameter, or a parameter's field."""
        if function.name in _OF_MANY_OWNERS:
            return None
        for parameter in function.parameters:
            name, fields = parameter["name"], parameter["fields"]
            if parameter["type"] == _TICKETS:  # which has an owner, but lives by its id
                return f"{name}.ticket_id" if _TICKETS in function.queries else None
            if name in ("owner", "key", "ticket_id") and not fields:
                return str(name)
            if field := next((field for field in fields if field in ("owner", "key")), None):
                return f"{name}.{field}"
        return None

    @cached_property
    def routed(self) -> dict[str, str]:
        """The functions that go to their key's node, since anything may call them on another."""
        keyed = self._reaching(self.sharded) | {"weir_private.now_for"}
        able = {name for name in keyed if self._can_route(self.functions[name])}
        called = {used for name, uses in self._uses.items() if name not in able for used in uses}
        chosen = sorted(name for name in able if name.startswith("weir.") or name in called)
        return {name: self.key_of(self.functions[name]) or "" for name in chosen}

    def _can_route(self, function: Function) -> bool:
        """Not if it runs with its caller's rights, or is inlined and leaves the work to others."""
        works = self.is_planned_by_citus(function) or "weir_private.now" in function.mentions
        is_inner = function.name.startswith("weir_private.")
        return (
            self.key_of(function) is not None
            and function.result not in ("record", "anyelement")
            and (function.is_definer or (is_inner and (function.language == "plpgsql" or works)))
        )

    def can_be_copied(self, function: Function) -> bool:
        """Whether its own statements stay within one shard, and the tables that every node has."""
        changed = {
            name.text
            for name in lexer.names(function.body)
            if name.before.text in ("into", "update") or lexer.follows_delete(function.body, name)
        }
        return (
            not function.queries & self.views
            and not changed & (self.spread.keys() - self.sharded)
            and (not function.queries & self.sharded or self.key_of(function) is not None)
        )

    @cached_property
    def copied(self) -> set[str]:
        """What the routed functions reach, and what leads from there to a table."""
        useful = self._reaching(set(self.spread)) | self.routed.keys() | self.users_of(self.routed)
        able = {
            name
            for name in useful & self.functions.keys() - self._need_coordinator
            if self.can_be_copied(self.functions[name]) and not name.startswith("weir_caller.")
        }
        starts = (self.routed.keys() | LIKELY_KEYS.keys()) & able
        return self._used_by(starts, excepted=self._uses.keys() - able) & able
