"""Rules that hold for every object, checked in the catalog so that none is forgotten."""

from scripts.build_migration import INSTALL

OURS = "pronamespace::regnamespace::text in ('weir', 'weir_private')"


def test_every_public_object_has_a_comment(db):
    assert not db.column("""
        select proname from pg_proc
        where pronamespace = 'weir'::regnamespace and obj_description(oid, 'pg_proc') is null
        union all
        select relname from pg_class
        where relnamespace = 'weir'::regnamespace and obj_description(oid, 'pg_class') is null
          and obj_description(reltype, 'pg_type') is null
    """)


def test_no_public_function_is_overloaded_or_strict(db):
    assert not db.column("""
        select proname from pg_proc where pronamespace = 'weir'::regnamespace
        group by proname having count(*) > 1 or bool_or(proisstrict)""")


def test_every_definer_pins_its_search_path(db):
    assert not db.column(f"""
        select proname from pg_proc where {OURS} and prosecdef
          and not coalesce('search_path=pg_catalog, pg_temp' = any (proconfig), false)""")


def test_only_the_clock_reads_the_time(db):
    assert db.column(rf"""
        select proname from pg_proc
        where {OURS} and prosrc || coalesce(pg_get_function_sqlbody(oid), '')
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
          and atttypid::regtype::text like 'reg%'""")


def test_function_bodies_keep_the_line_length_that_sqlfluff_cannot_see():
    assert not [
        f"{path.name}:{number}"
        for path in INSTALL.parent.rglob("*.sql")
        for number, line in enumerate(path.read_text().splitlines(), start=1)
        if len(line) > 100
    ]
