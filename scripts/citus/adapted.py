"""The functions that take the place of the ordinary ones on Citus."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from scripts.citus import lexer
from scripts.citus.bodies import forwarding, passing_on, plpgsql_body, plpgsql_head, statement
from scripts.citus.catalog import Function
from scripts.citus.copies import copy_name
from scripts.citus.plan import LIKELY_KEYS, Plan

_NESTED = "citus.allow_nested_distributed_execution = on"
_CUSTOM_PLANS = "plan_cache_mode = force_custom_plan"
# A query on several shards would take a forwarded call to other nodes, and Citus 13.2 can crash on
# that. The styles make arguments and results mean the same as text on every node.
_ROUTED = (
    "citus.multi_task_query_log_level = error",
    "datestyle = 'ISO'",
    "intervalstyle = 'postgres'",
)
_PLAIN = "weir_node.plain_"


@dataclass(frozen=True)
class Adapted:
    name: str
    is_for_workers: bool
    statement: str
    call: str = ""
    """How it calls one shard's copy, for `{calls}` in the statement."""


def adapted_functions(plan: Plan, originals: Mapping[str, Function]) -> Iterator[Adapted]:
    for function in plan.functions.values():
        is_for_workers = function.name in plan.on_workers
        if edits := list(lexer.whole_rows(function.body, plan.spread)):
            function = function.with_body(lexer.replaced(function.body, edits))
        if function.name in plan.routed or function.name in LIKELY_KEYS:
            yield _routed(plan, function)
        elif plan.is_planned_by_citus(function) and not function.name.startswith("weir_node."):
            # Citus cannot plan a SQL function's queries, and one that is inlined would read the
            # coordinator's empty table.
            head = plpgsql_head(function, _NESTED, _CUSTOM_PLANS)
            yield Adapted(function.name, is_for_workers, statement(head, plpgsql_body(function)))
        elif is_for_workers and function.name.startswith("weir_caller."):
            yield from _behind_wrappers(plan, function)
        elif is_for_workers:
            yield Adapted(function.name, True, _unbound(function))
        for name in sorted(name for name in function.mentions if name.startswith(_PLAIN)):
            original = originals[name.replace(_PLAIN, "weir_private.")]
            head = original.head.replace(original.name, name, 1)
            yield Adapted(name, True, statement(head, original.quoted_body))


def _routed(plan: Plan, function: Function) -> Adapted:
    """It calls its shard's copy, or else goes to its key's node, or else has Citus plan it."""
    key = plan.routed.get(function.name) or LIKELY_KEYS[function.name]
    is_keyed, is_copied = function.name in plan.routed, function.name in plan.copied
    settings = [_NESTED, *_ROUTED] if is_keyed else []
    steps = [forwarding(function, key)] if is_keyed else []
    if not is_copied:
        head = plpgsql_head(function, *settings, _CUSTOM_PLANS)
        return Adapted(function.name, True, statement(head, plpgsql_body(function, *steps)))

    if not any(setting.startswith("plan_cache_mode") for setting in function.settings):
        _search_path, *by_key = plan.functions["weir.admit"].settings  # see core/planner.sql
        settings += [s.replace("=", " = ") for s in by_key]
    if plan.is_planned_by_citus(function):
        steps.append("perform set_config('plan_cache_mode', 'force_custom_plan', true);")
    shard = f"weir_node.copied_shard({key}, {str(function.writes).lower()})"
    variables = f"declare\n  routed_shard bigint := {shard};\n"
    body = plpgsql_body(function, "\n".join(["{calls}", *steps]), variables)
    enlisting = "perform {shard}.enlist(); " if function.writes else ""
    call = f"{enlisting}{passing_on(function, copy_name(function.name))}"
    dispatch = f"if routed_shard = {{id}} then {call} end if;"
    return Adapted(
        function.name, True, statement(plpgsql_head(function, *settings), body), dispatch
    )


def _unbound(function: Function) -> str:
    """A RETURN body that reads a field of a row depends on that row's type. Citus takes the type to
    depend on all that such a body calls, and refuses the circle. A quoted body records neither.
    """
    if function.is_bound and function.reads_a_field:
        return statement(function.head, f"{function.quoted_body}  -- for Citus")
    return function.definition.strip()


def _behind_wrappers(plan: Plan, caller: Function) -> Iterator[Adapted]:
    """Roles can name weir_private on a worker, and so run there whatever their level covers. But
    the definers behind weir_caller trust their arguments, so levels cover wrappers in weir_node.
    """
    edits = []
    for name in lexer.names(caller.definition):
        if name.is_called and name.text.startswith("weir_private."):
            inner, wrapper = plan.functions[name.text], name.text.replace("_private.", "_node.")
            head = (
                f"CREATE OR REPLACE FUNCTION {wrapper}({inner.signature})\n"
                f" RETURNS {inner.returns}\n"
                " LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp\n"
            )
            yield Adapted(
                wrapper, True, statement(head, f"begin {passing_on(inner, inner.name)} end")
            )
            edits.append((name.start, name.end, wrapper))
    yield Adapted(caller.name, True, lexer.replaced(caller.definition, edits).strip())
