"""The code in a database, as PostgreSQL itself prints it: functions, views and composite types."""

from dataclasses import dataclass
from typing import Any

import psycopg


@dataclass(frozen=True)
class Code:
    """One function, procedure, view or composite type."""

    interface: list[str]
    """A routine's signature, or the columns of a view or type."""
    definition: str | None
    comment: str | None

    def differs_from(self, new: "Code") -> bool:
        """Whether it works differently, whatever its comment says."""
        return (self.interface, self.definition) != (new.interface, new.definition)

    def can_become(self, new: "Code") -> bool:
        """Whether PostgreSQL can change it in place, which lets it add columns at the end only."""
        return new.interface[: len(self.interface)] == self.interface


_CODE = """
with ours as (
  select oid, nspname from pg_namespace where nspname in ('weir', 'weir_caller', 'weir_private')
)
select format('%s %s.%s', case prokind when 'p' then 'procedure' else 'function' end,
              nspname, proname),
       array[pg_get_function_arguments(p.oid), pg_get_function_result(p.oid)],
       pg_get_functiondef(p.oid), obj_description(p.oid, 'pg_proc')
from pg_proc p join ours on ours.oid = pronamespace
union all
select format('%s %s.%s', case relkind when 'v' then 'view' else 'type' end, nspname, relname),
       array(select concat_ws(' ', quote_ident(attname), format_type(atttypid, atttypmod),
                              'collate ' || nullif(attcollation, 0)::regcollation)
             from pg_attribute where attrelid = c.oid and attnum > 0 and not attisdropped
             order by attnum),
       concat(reloptions, pg_get_viewdef(c.oid)),
       coalesce(obj_description(c.oid, 'pg_class'), obj_description(reltype, 'pg_type'))
from pg_class c join ours on ours.oid = relnamespace where relkind in ('v', 'c')
"""


def read_code(db: psycopg.Connection[Any]) -> dict[str, Code]:
    """All of pgweir's code, by keys such as "function weir.add_credits"."""
    return {key: Code(*rest) for key, *rest in db.execute(_CODE)}
