"""Orders and their lines: what each may require of the other, under any race."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.listings import codes, problems
from tests.support import collide, every_isolation, raises, wait_until, waiters_for

ORDER = {
    "name": "order",
    "table": "orders",
    "key": "id",
    "column": "status",
    "initial": "open",
    "soft_delete": "is_deleted",
    "states": {"open": {}, "shipped": {}, "closed": {}},
    "transitions": {
        "ship": {"from": ["open"], "to": "shipped", "requires_children": {"line": ["packed"]}},
        "close": {"from": ["open"], "to": "closed"},
        "recall": {"from": ["shipped"], "to": "open"},
    },
}
LINE = {
    "name": "line",
    "table": "lines",
    "key": "id",
    "column": "status",
    "initial": "new",
    "soft_delete": "is_deleted",
    "parent": {"lifecycle": "order", "column": "order_id", "insert_while": ["open"]},
    "states": {"new": {}, "packed": {}},
    "transitions": {
        "pack": {"from": ["new"], "to": "packed", "requires_parent": ["open"]},
        "unpack": {"from": ["packed"], "to": "new", "requires_parent": ["open"]},
    },
}


@pytest.fixture(autouse=True)
def family(db):
    """Order 1 has the packed line 1, and order 2 the new line 2. Order 1 is from before."""
    db.run("""
        create table orders (id bigint primary key, status text, is_deleted boolean);
        create table lines (
          id bigint primary key, order_id integer, status text, is_deleted boolean);
        insert into orders values (1);
        insert into lines values (1, 1, 'packed', null), (3, 1, 'new', true)""")
    db.call("define_lifecycle", LINE)
    db.call("define_lifecycle", ORDER)
    db.run("insert into orders values (2); insert into lines values (2, 2)")


def move(db, lifecycle, key, transition, **options):
    return codes(db.call("try_apply_transition", lifecycle, str(key), transition, **options))


def ship(db):
    return move(db, "order", 1, "ship")


def writing(statement):
    def write(db):
        try:
            db.run(statement)
        except Exception as error:
            if error.sqlstate != "WR107":
                raise
            return ["wrong_parent_state"]
        return []

    return write


SPOILERS = {
    "unpack": lambda db: move(db, "line", 1, "unpack"),
    "batch": lambda db: codes(db.call("apply_transitions", "line", ["1"], "unpack")),
    "insert": writing("insert into lines values (9, 1)"),
    "move": writing("update lines set order_id = 1 where id = 2"),
    "restore": writing("update lines set is_deleted = false where id = 3"),
}


def test_an_order_ships_only_when_every_line_is_packed(db):
    foretold = db.call("check_transition", "order", "2", "ship").denials
    assert [(d["code"], d["found"]) for d in foretold] == [("children_not_ready", {"new": 1})]
    assert move(db, "order", 2, "ship") == ["children_not_ready"]
    assert move(db, "line", 2, "pack") == move(db, "order", 2, "ship") == []
    assert problems(db) == []


@every_isolation
@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
@pytest.mark.parametrize("ships_first", [True, False])
def test_of_a_shipment_and_a_new_unpacked_line_the_later_is_refused(
    weir_dsn, isolation, spoil, ships_first
):
    if ships_first:
        assert collide(weir_dsn, ship, spoil, isolation) == ([], ["wrong_parent_state"])
    else:
        assert collide(weir_dsn, spoil, ship, isolation) == ([], ["children_not_ready"])


@pytest.mark.parametrize("has_record", [False, True])
def test_an_old_snapshot_cannot_ship_past_a_line_that_it_does_not_see(db, connect, has_record):
    if has_record:
        db.call("adopt_subjects", "order")
    rival = connect()
    with raises("40001"), rival.transaction():
        rival.run("set transaction isolation level repeatable read; select from orders")
        db.run("insert into lines values (9, 1)")
        ship(rival)


@every_isolation
@pytest.mark.parametrize("ships_first", [True, False])
def test_guards_on_both_sides_share_the_lock(db, weir_dsn, isolation, ships_first):
    db.run("""
        create function all_packed(o orders, c weir.transition_context) returns boolean
        language sql stable return not exists (
          select from lines where order_id = (o).id and status = 'new' and is_deleted is null);
        create function is_open(l lines, c weir.transition_context) returns boolean
        language sql stable
        return (select status is distinct from 'shipped' from orders where id = (l).order_id)""")
    order, line = copy.deepcopy([ORDER, LINE])
    order["transitions"]["ship"] = {"from": ["open"], "to": "shipped", "guards": ["all_packed"]}
    line["transitions"]["unpack"] = {"from": ["packed"], "to": "new", "guards": ["is_open"]}
    db.call("define_lifecycle", order)
    db.call("define_lifecycle", line)
    rivals = [SPOILERS["unpack"], ship][:: -1 if ships_first else 1]
    assert collide(weir_dsn, *rivals, isolation) == ([], ["guard_failed"])


def test_rollbacks_keep_to_both_rules(db):
    def undo(lifecycle):
        return codes(db.call("try_rollback_transition", lifecycle, "2"))

    assert move(db, "line", 2, "pack") == move(db, "order", 2, "ship") == []
    assert undo("line") == ["wrong_parent_state"]
    assert move(db, "order", 2, "recall") == undo("line") == []
    assert undo("order") == ["children_not_ready"]


def test_a_missing_or_deleted_parent_takes_no_children(db):
    db.run("update orders set is_deleted = true where id = 2")
    for parent in (2, 77):
        with raises("WR107", "wrong_parent_state") as error:
            db.run("insert into lines values (9, %s)", parent)
        assert error.message == "cannot add this line: it has no order"
    db.run("insert into lines values (9, null)")
    assert move(db, "line", 9, "pack") == ["wrong_parent_state"]
    db.run("delete from orders; delete from lines")


def test_changes_cannot_take_a_child_past_its_parent(db):
    assert ship(db) == []
    assert move(db, "line", 2, "pack", changes={"order_id": 1}) == ["wrong_parent_state"]


def test_an_import_may_load_the_lines_of_a_shipped_order(db):
    assert ship(db) == []
    with db.transaction():
        db.call("begin_import", "line")
        db.run("insert into lines values (9, 1, 'packed')")
        db.call("end_import", "line")
    assert db.value("select count(*) from lines where order_id = 1") == 3


def test_a_role_needs_no_right_on_the_other_table(db, login):
    packer = login("use")
    db.run(f"grant select, insert, update on lines to {packer.info.user}")
    packer.run("insert into lines values (9, 1)")
    assert (move(packer, "line", 9, "pack"), ship(db)) == ([], [])


def test_one_statement_can_make_an_order_and_many_lines(db):
    db.run("""with made as (insert into orders values (5) returning id)
              insert into lines select n, id from made, generate_series(10, 1009) n""")
    assert db.call("check_transition", "order", "5", "ship").denials[0]["found"] == {"new": 1000}
    assert db.column("select kind from weir.subject_history('order', '5')") == ["creation"]


def test_what_one_side_says_wrongly_of_the_other_is_an_error_and_a_problem(db):
    typo = copy.deepcopy(ORDER)
    typo["transitions"]["ship"]["requires_children"] = {"line": ["paked"]}
    assert "no state" in db.call("validate_lifecycle", typo).message
    db.call("define_lifecycle", typo)
    with raises("22023", "unknown_state"):
        ship(db)
    db.call("define_lifecycle", ORDER)
    db.call("detach_lifecycle", "line")
    with raises("22023", "lifecycle_detached"):
        ship(db)
    assert problems(db) == [
        "lifecycle order, at transitions.ship.requires_children.line: "
        'lifecycle "line" is not in force'
    ]
    db.call("define_lifecycle", LINE)
    db.call("detach_lifecycle", "order")
    with raises("22023", "lifecycle_detached"):
        db.run("insert into lines values (9, 1)")


def test_a_lifecycle_can_be_its_own_parent(db):
    tree = copy.deepcopy(LINE) | {"parent": {"lifecycle": "line", "column": "order_id"}}
    tree["transitions"] = {
        "pack": {"from": ["new"], "to": "packed", "requires_children": {"line": ["packed"]}}
    }
    db.call("define_lifecycle", tree)
    db.run("insert into lines values (10, null), (11, 10)")
    assert [move(db, "line", key, "pack") for key in (10, 11, 10)] == [
        ["children_not_ready"],
        [],
        [],
    ]


def test_a_child_that_changes_parents_locks_them_in_the_order_of_a_batch(db, connect):
    db.run("""
        create table folders (id text primary key, status text, is_deleted boolean);
        create table files (id bigint primary key, order_id text, status text, is_deleted boolean);
        insert into folders values ('aa', 'open'), ('b', 'open');
        insert into files values (1, 'b', 'new')""")
    closing = {"close": ORDER["transitions"]["close"]}
    parent = {"lifecycle": "folder", "column": "order_id"}
    db.call(
        "define_lifecycle", ORDER | {"name": "folder", "table": "folders", "transitions": closing}
    )
    db.call("define_lifecycle", LINE | {"name": "file", "table": "files", "parent": parent})
    batch, mover = connect(), connect()
    with ThreadPoolExecutor(1) as pool, batch.transaction():
        move(batch, "folder", "aa", "close")
        moved = pool.submit(mover.run, "update files set order_id = 'aa'")
        wait_until(lambda: waiters_for(db, batch))
        assert db.column("select id from folders for update skip locked") == ["b"]
    assert moved.result().rowcount == 1
