"""Writing PL/pgSQL around a function's own text. No rule is written here."""

from scripts.citus import lexer
from scripts.citus.catalog import Function


def statement(head: str, body: str) -> str:
    assert "$function$" not in body
    return f"{head}AS $function$\n{body.strip()}\n$function$"


def plpgsql_head(function: Function, *settings: str) -> str:
    head = function.head.replace("\n LANGUAGE sql\n", "\n LANGUAGE plpgsql\n")
    return head + "".join(f" SET {setting}\n" for setting in settings)


def plpgsql_body(function: Function, prologue: str = "", variables: str = "") -> str:
    """Its body as PL/pgSQL. The prologue runs before even its variables are set."""
    if function.language == "plpgsql":
        directive, block = lexer.split_directive(function.body)
    else:
        directive, block = "#variable_conflict use_column", f"begin\n{_returning(function)};\nend"
    if prologue:
        block = f"{variables}begin\n{prologue}\n{block};\nend"
    return f"{directive}\n{block}"


def _returning(function: Function) -> str:
    query = function.quoted_body.strip()
    if any(token.text == ";" for token in lexer.tokens(query)):
        raise ValueError(
            f"{function.name} uses a spread table, so give it one statement or PL/pgSQL"
        )
    return f"return query {query}\n" if function.returns_set else f"return ({query}\n)"


def passing_on(function: Function, callee: str) -> str:
    """Statements that return what another function of the same shape does."""
    call = f"{callee}({function.arguments})"
    if function.returns_set:
        return f"return query select * from {call}; return;"
    return f"perform {call}; return;" if function.result == "void" else f"return {call};"


def forwarding(function: Function, key: str) -> str:
    """A statement that has the key's node make the call, unless this is that node."""
    casts = (
        f"%L::{p['type']}" + (' collate "C"' if p["is_text"] else "") for p in function.parameters
    )
    call = f"format('{function.name}({', '.join(casts)})', {function.arguments})"
    routing = f"{key}, {str(function.writes).lower()}"
    rows = f"(select weir_node.forward({routing}, {call}))"
    if function.returns_set:
        returning = f"return query select * from unnest({rows}::{function.result}[]); return;"
    elif function.result == "void":
        returning = f"perform {rows}; return;"
    else:
        returning = f"return ({rows})[1]::{function.result};"
    return f"if weir_node.is_elsewhere({routing}) then\n  {returning}\nend if;"
