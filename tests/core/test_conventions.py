"""Rules that hold for every object, checked in the catalog so that none is forgotten."""

import re

import pytest

from pgweir.schema import MIGRATIONS
from scripts.build_migration import SQL

OURS = "pronamespace::regnamespace::text in ('weir', 'weir_caller', 'weir_private')"
SOURCES = sorted(SQL.rglob("*.sql"))


@pytest.fixture(scope="module")
def row_types():
    """A pattern for the name of any table or composite type."""
    source = "".join(path.read_text() for path in SOURCES)
    return "|".join(re.findall(r"^create (?:table|type) ([\w.]+) (?:as )?\(", source, re.M))


def test_every_public_object_has_a_comment(db):
    assert not db.column("""
        select proname from pg_proc
        where pronamespace = 'weir'::regnamespace and obj_description(oid, 'pg_proc') is null
        union all
        select relname from pg_class
        where relnamespace = 'weir'::regnamespace and obj_description(oid, 'pg_class') is null
          and obj_description(reltype, 'pg_type') is null
    """)


def test_no_function_is_overloaded_or_strict(db):
    assert not db.column(f"""
        select proname from pg_proc where {OURS}
        group by pronamespace, proname having count(*) > 1 or bool_or(proisstrict)""")


def test_a_write_that_returns_a_row_returns_a_set_so_that_it_runs_once(db):
    assert not db.column("""
        select proname from pg_proc p join pg_type t on t.oid = prorettype
        where pronamespace = 'weir'::regnamespace and provolatile = 'v' and not proretset
          and (typtype = 'c' or t.oid = 'record'::regtype)
          and proname !~ '^check_' and proname <> 'subject_status'""")


def test_planner_settings_follow_a_stated_pattern(db):
    by_key = {
        "plan_cache_mode=force_generic_plan",
        "enable_seqscan=off",
        "enable_bitmapscan=off",
        "jit=off",
    }
    report = {"plan_cache_mode=force_custom_plan", "jit=off"}
    users_code = {"plan_cache_mode=auto", "enable_seqscan=on", "enable_bitmapscan=on"}
    settings = db.rows(f"""
        select proname, array_agg(setting) from pg_proc, unnest(proconfig) setting
        where {OURS} and setting ~ '^(plan_|enable_|jit|random_page|join_|from_)'
        group by pg_proc.oid""")
    patterns = (by_key, report, users_code)
    assert [name for name, used in settings if set(used) not in patterns] == []


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: str(path.relative_to(SQL)))
def test_rows_are_built_by_column_name(path, row_types):
    code = re.sub(r"--.*", "", path.read_text())
    code = re.sub(r"create function weir_private.new_\w+\([^;]*\nreturn row\([^;]*;", "", code)
    by_position = [
        r"insert into [\w.]+(?: as \w+)?\s+(?:values|select|overriding)",
        rf"(?<!null)::(?:{row_types})\b(?!\[)",
        r"(?::=|return|return next)\s+(?:row\s*)?\((?!\s*select)[^()]*(?:\([^()]*\)[^()]*)*,",
    ]
    assert [found for pattern in by_position for found in re.findall(pattern, code)] == []


def test_a_constructor_gives_each_argument_to_the_field_of_its_name(db):
    constructors = db.rows(rf"""
        select proargnames, pg_get_function_sqlbody(p.oid), array(
          select attname::text from pg_attribute
          where attrelid = typrelid and attnum > 0 and not attisdropped order by attnum)
        from pg_proc p join pg_type t on t.oid = prorettype
        where {OURS} and proname ~ '^new_' and pg_get_function_sqlbody(p.oid) ~ '^RETURN ROW'""")
    assert constructors
    for arguments, body, fields in constructors:
        used = re.search(r"ROW\((.*)\)", body)[1].replace('"', "").split(", ")
        assert arguments == used == fields


def test_constraints_are_named_for_what_they_state(db):
    assert not db.column(r"""
        select conname from pg_constraint
        where connamespace = 'weir_private'::regnamespace and contype = 'c'
          and conname ~ '_check\d*$'""")


def test_every_table_with_a_figure_or_a_kind_states_an_invariant(db):
    assert not db.column("""
        select distinct relname from pg_class c join pg_attribute a on attrelid = c.oid
        where relnamespace = 'weir_private'::regnamespace and relkind = 'r'
          and attname in ('amount', 'attempts', 'failures', 'hits', 'kind', 'remaining', 'revision',
                          'scale', 'status')
          and not exists (select from pg_constraint where conrelid = c.oid and contype = 'c')""")


def test_every_definer_pins_its_search_path(db):
    assert not db.column(f"""
        select proname from pg_proc where {OURS} and prosecdef
          and not coalesce('search_path=pg_catalog, pg_temp' = any (proconfig), false)""")


def test_only_the_clock_reads_the_time(db):
    assert db.column(rf"""
        select proname from pg_proc
        where {OURS} and proname not in ('turn_away_waiting_calls', 'restore_clock')
          and prosrc || coalesce(pg_get_function_sqlbody(oid), '')
          ~* '(clock|statement|transaction|current)_timestamp|[^.]\mnow\(\)'""") == ["now"]


def test_nothing_is_granted_at_first(db):
    assert db.rows("select * from weir_private.granted") == []


def test_every_name_in_a_level_exists(db):
    assert not db.column("""
        select name from weir_private.public_access
        except select proname from pg_proc where pronamespace = 'weir'::regnamespace
        except select relname from pg_class where relnamespace = 'weir'::regnamespace""")


def test_no_table_has_a_column_that_pg_upgrade_refuses(db):
    assert not db.column("""
        select attname from pg_attribute join pg_class c on c.oid = attrelid
        where relnamespace = 'weir_private'::regnamespace and relkind = 'r' and attnum > 0
          and atttypid::regtype::text like 'reg%' and atttypid <> 'regclass'::regtype""")


def test_function_bodies_keep_the_line_length_that_sqlfluff_cannot_see():
    scripts = [p for name in ("citus", "schema") for p in (MIGRATIONS.parent / name).glob("*.sql")]
    assert not [
        f"{path.name}:{number}"
        for path in [*SOURCES, *scripts]
        for number, line in enumerate(path.read_text().splitlines(), start=1)
        if len(line) > 100 and not line.startswith("\\set ")  # psql cannot continue those
    ]
