"""The SQL of an installation or upgrade, for whichever tool runs it.

A run is `begin_sql`, `locks_sql`, each `step_sql` in order and `finish_sql`, in one transaction.
The first notes the version that the database had, and the others do only what that version needs.
"""

import json
import re
from functools import cache
from pathlib import Path

_HERE = Path(__file__).parent
MIGRATIONS = _HERE.parent / "migrations"
LOCK = f"pg_catalog.pg_advisory_xact_lock({int.from_bytes(b'pgweir')})"
OLD_VERSION = "pg_catalog.current_setting('pgweir.old_version')::integer"
IS_DISTRIBUTED = "pg_catalog.to_regclass('weir_node.routes') is not null"
CITUS = _HERE.parent / "citus"
CITUS_BY_HAND = ("tables", "routing", "plumbing", "near", "levels", "health")
CITUS_CODE = ("originals", "generated/adapted", *CITUS_BY_HAND, "copies", "code")

_INCLUDE = re.compile(r"^\\ir (\S+)$", re.MULTILINE)
_VARIABLE = re.compile(r"^\\set (\w+) '(.*)'$", re.MULTILINE)
_LOCK_LINE = re.compile(r"^-- Locks (.+) in (.+) mode\.$", re.MULTILINE)
# The second migration ends by finishing the run, which is now left to the newest code.
_OWN_FINISH = "-- The hand-written part of the unreleased migration that runs once the new code"


@cache
def step_files() -> dict[int, Path]:
    """The SQL of each migration, by the schema version that it leads to."""
    paths = sorted((MIGRATIONS / "sql").glob("*.sql"))
    return {int(path.name.split("_")[1]): path for path in paths}


def latest_version() -> int:
    """The schema version that this package needs."""
    return max(step_files())


def expand(script: Path) -> str:
    """A script's text as psql would send it, with its includes and its variables filled in."""
    text = _with_includes(script)
    for name, value in _VARIABLE.findall(text):
        text = re.sub(rf"(?<=\s):{name}\b", value, text)
    return _VARIABLE.sub("", text)


def _with_includes(script: Path) -> str:
    text = script.read_text(encoding="utf-8")
    return _INCLUDE.sub(lambda include: _with_includes(script.parent / include[1]), text)


def citus_sql(*names: str) -> str:
    """These scripts for Citus, one after another."""
    return "\n".join(expand(CITUS / f"{name}.sql") for name in names)


@cache
def install_sql(after_version: int = 0) -> str:
    """One statement that brings any database up to date, one caller at a time.

    With `after_version` it is shorter, and refuses a database that is older than that.
    """
    steps = [step_sql(version) for version in step_files() if version > after_version]
    parts = [begin_sql(after_version), locks_sql(), *steps, finish_sql()]
    return _statement("run", "true", "\n".join(parts))


def begin_sql(oldest_version: int = 0) -> str:
    """Waits its turn, notes the version, and checks that the run can succeed."""
    latest = latest_version()
    return "\n".join(
        [
            f"do $$ begin perform {LOCK}; end $$;",
            expand(_HERE / "begin.sql"),
            _when(f"< {oldest_version}", expand(_HERE / "too_old.sql")),
            _when(f"between 1 and {latest}", expand(_HERE / "role.sql")),
            _when(f"< {latest}", expand(_HERE / "may_create.sql")),
            _when(f"<= {latest}", citus_sql("before")),
        ]
    )


def locks_sql() -> str:
    """Takes the locks that the missing steps declare in their first lines."""
    wanted = [
        {"version": version, "relation": relation, "mode": mode}
        for version, path in step_files().items()
        for relation, mode in _LOCK_LINE.findall(expand(path))
    ]
    script = expand(_HERE / "locks.sql").replace("$wanted$[]$wanted$", f"'{json.dumps(wanted)}'")
    return _when(f"between 2 and {latest_version() - 1}", script)  # the second takes its own


def step_sql(version: int) -> str:
    """One migration. The first installs the current schema, which leaves nothing for the rest."""
    if version == 1:
        return _when("= 0", expand(_HERE.parent / "sql" / "install.sql"))
    text = expand(step_files()[version])
    text = text.partition(_OWN_FINISH)[0] if version == 2 else text
    return _when(f"between 1 and {version - 1}", text)


def finish_sql() -> str:
    """What is done once, by the newest code, after the last step."""
    latest = latest_version()
    adapt = _statement("citus", IS_DISTRIBUTED, citus_sql("role", *CITUS_CODE, "apply"))
    compile_again = "pg_catalog.current_setting('pgweir.recompiles')::boolean"
    upgrade = f"""
        do $$ begin perform weir_private.finish_upgrade({compile_again}); end $$;
        {adapt}
        do $$ begin perform weir_private.retire_old_code(); end $$;"""
    return "\n".join(
        [
            _when(f"between 1 and {latest - 1}", upgrade),
            _when(f"= {latest}", "do $$ begin perform weir_private.mend_schema(); end $$;"),
            expand(_HERE / "end.sql"),
        ]
    )


def clean_up_sql() -> str:
    """For a transaction of its own after an upgrade: drops what old calls no longer need."""
    return expand(_HERE / "clean_up.sql")


def _when(old_version_test: str, script: str) -> str:
    return _statement("part", f"{OLD_VERSION} {old_version_test}", script)


def _statement(tag: str, condition: str, script: str) -> str:
    """One statement that runs the script if the condition holds. `tag` names its quotes."""
    return f"""do ${tag}$
declare
  v_detail text;
begin
  if {condition} then
    execute ${tag}_sql$
{script}
${tag}_sql$;
  end if;
exception when others then  -- raised anew, or its context would quote the whole script
  get stacked diagnostics v_detail = pg_exception_detail;
  raise exception using errcode = sqlstate, message = sqlerrm, detail = v_detail;
end
${tag}$;"""
