"""The template of one shard's copy of the functions. Only names differ from `sql/`.

`{shard}` stands for the copy's schema, and `{credit_entries}` and its like for what a table's name
ends with in this shard. `{low}` and `{high}` bound the hashes of the shard's keys.
"""

from collections.abc import Iterator, Mapping

from scripts.citus import lexer
from scripts.citus.bodies import passing_on, plpgsql_body, plpgsql_head, statement
from scripts.citus.catalog import Function
from scripts.citus.plan import Plan


def copy_name(name: str) -> str:
    schema, _, function = name.partition(".")
    return f"{{shard}}{'_public' if schema == 'weir' else ''}.{function}"


def copied_functions(plan: Plan, originals: Mapping[str, Function]) -> Iterator[str]:
    for name in sorted(plan.copied):
        # What Citus needs done another way may need nothing of the kind in a copy.
        original = originals.get(name)
        is_fit = original and original.queries & plan.spread.keys() and plan.can_be_copied(original)
        yield _copy(plan, original if original and is_fit else plan.functions[name])


def is_checked(plan: Plan, function: Function) -> bool:
    """Whether its copy makes sure that its key is the shard's, and else calls the ordinary one."""
    can_pass_on = function.returns_set or function.result != "record"
    uses_shard = function.language == "plpgsql" and function.queries & plan.sharded
    return function.name in plan.routed or bool(uses_shard and can_pass_on)


def _copy(plan: Plan, function: Function) -> str:
    head, body = function.head, function.quoted_body
    if is_checked(plan, function):
        head, body = plpgsql_head(function), plpgsql_body(function, "{check}")
    is_foreign = f'hashtext({plan.key_of(function)} collate "C") not between {{low}} and {{high}}'
    check = f"if {is_foreign} then {passing_on(function, function.name)} end if;"
    body = lexer.replaced(body, _renamings(plan, function, body)).replace("{check}", check)
    return statement(head.replace(function.name, copy_name(function.name), 1), body)


def _renamings(plan: Plan, function: Function, body: str) -> Iterator[tuple[int, int, str]]:
    for name in lexer.names(body):
        table = name.text.partition(".")[2]
        if name.is_called and name.text in plan.copied and _may_call(plan, function, name.text):
            yield name.start, name.end, copy_name(name.text)
        elif name.is_queried and name.text in plan.spread:
            yield name.end, name.end, f"{{{table}}}" + ("" if name.has_alias else f" as {table}")
    yield from lexer.whole_rows(body, plan.spread)
    for token in lexer.constraints(body):
        (table,) = (name for name, r in plan.relations.items() if token.text in r.constraints)
        yield token.end, token.end, f"{{{table.partition('.')[2]}}}"


def _may_call(plan: Plan, caller: Function, name: str) -> bool:
    """Code of several keys may call only those copies that cannot take a key for their shard's."""
    callee = plan.functions[name]
    is_trusting = bool(callee.queries & plan.sharded) and not is_checked(plan, callee)
    return not is_trusting or plan.key_of(caller) is not None
