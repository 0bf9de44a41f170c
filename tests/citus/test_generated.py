"""The generated code, and the generator, with no need of Citus."""

import pytest

from scripts.build_citus import GENERATED, generated_texts
from scripts.check_plpgsql import PROBLEMS
from scripts.citus import lexer


@pytest.fixture
def topology(request):
    return getattr(request, "param", "plain")


def test_the_generated_files_are_up_to_date(db):
    for name, text in generated_texts(db).items():
        assert (GENERATED / name).read_text() == text, "run `make generated`"


def test_a_table_in_a_comment_a_string_or_a_type_is_not_queried():
    source = """
        declare v weir_private.a; -- from weir_private.b
        begin
          perform 'from weir_private.c', null::weir_private.d
          from weir_private.e(1), weir_private.f;
          insert into weir_private.g (x) select /* , weir_private.h */ 1 from weir_private.i;"""
    assert [name.text[-1] for name in lexer.names(source) if name.is_queried] == ["f", "g", "i"]


@pytest.mark.parametrize("topology", ["copies"], indirect=True)
def test_a_copy_passes_on_a_key_that_is_not_its_shards(db):
    for owner in "abcdefgh":
        db.run("select weir_shard_1_public.add_credits(%s, 5)", owner)
    rows = "select tableoid::regclass::text, count(*) from weir_private.credit_entries group by 1"
    assert dict(db.rows(rows)).keys() == {f"weir_private.credit_entries_{n}" for n in (1, 2)}
    assert {db.call("credit_balance", owner) for owner in "abcdefgh"} == {5}


@pytest.mark.parametrize("topology", ["copies"], indirect=True)
def test_plpgsql_check_passes_the_generated_code(db):
    if not db.rows("select from pg_available_extensions where name = 'plpgsql_check'"):
        pytest.skip("this PostgreSQL has no plpgsql_check")
    db.run("create extension plpgsql_check")
    by_hand = ("weir_node.", "weir_private.node_")  # which need Citus's catalog
    assert [row for row in db.rows(PROBLEMS) if not row[0].startswith(by_hand)] == []
