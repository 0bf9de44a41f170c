"""Writes docs/sql-reference.md from the comments in an installed schema."""

import re
import textwrap
from pathlib import Path
from typing import Any

import psycopg

from pgweir.cluster import scratch_database
from pgweir.db.dsn import connect

REFERENCE = Path(__file__).parent.parent / "docs" / "sql-reference.md"
HEADER = """# SQL reference

Made from the schema's own comments by `make generated`. Everything is in schema `weir`. *Level* is
the lowest [access level](operations.md#access) that may use it.
"""

_LEVEL = """coalesce((select level from weir_private.public_access
                      where name = regexp_replace({}, '^try_', '')), 'installing role')"""
_COLUMNS = """(
  select string_agg(attname || ' ' || format_type(atttypid, null), ', ' order by attnum)
  from pg_attribute where attrelid = c.oid and attnum > 0)"""
SECTIONS = {
    "Functions": f"""
        select proname,
               concat('(', pg_get_function_arguments(oid), ')',
                      ' -> ' || pg_get_function_result(oid)),
               obj_description(oid, 'pg_proc'), {_LEVEL.format("proname")}
        from pg_proc where pronamespace = 'weir'::regnamespace
        order by regexp_replace(proname, '^try_', ''), length(proname)""",
    "Views": f"""
        select relname, '(' || {_COLUMNS} || ')', obj_description(oid, 'pg_class'),
               {_LEVEL.format("relname")}
        from pg_class c where relnamespace = 'weir'::regnamespace and relkind = 'v' order by 1""",
    "Types": f"""
        select relname, '(' || {_COLUMNS} || ')', obj_description(reltype, 'pg_type'), null
        from pg_class c where relnamespace = 'weir'::regnamespace and relkind = 'c' order by 1""",
}


def _entry(name: str, signature: str, comment: str, level: str | None) -> str:
    plain = re.sub(
        r"::\w+(\[\])?", "", signature.replace("timestamp with time zone", "timestamptz")
    )
    shape = textwrap.fill(
        name + plain.replace(" DEFAULT ", "=").replace("NULL", "null"), 96, subsequent_indent="  "
    )
    text = textwrap.fill(comment + (f" Level: {level}." if level else ""), 100)
    return f"\n### {name}\n\n```text\n{shape}\n```\n\n{text}\n"


def reference_text(db: psycopg.Connection[Any]) -> str:
    return HEADER + "".join(
        f"\n## {title}\n" + "".join(_entry(*row) for row in db.execute(query.encode()))
        for title, query in SECTIONS.items()
    )


if __name__ == "__main__":
    with scratch_database() as dsn, connect(dsn) as connection:
        REFERENCE.write_text(reference_text(connection), encoding="utf-8")
