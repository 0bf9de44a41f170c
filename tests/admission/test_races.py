import pytest

from tests.admission.requests import rate, request
from tests.support import collide, every_isolation, race

ROOM_FOR_ONE = {
    "credits": {"credits": {"owner": "org", "amount": 600}},
    "budget": {"credits": {"owner": "org", "amount": 100, "spender": ["key"]}},
    "rate": {"rates": [rate("tpm", 10, 6, "1 hour")]},
    "lease": {"leases": [{"key": "streams"}]},
}


@pytest.fixture(autouse=True)
def funded(db, weir_clock):
    db.call("add_credits", "org", 1000)
    db.call("set_budget", "org", ["key"], 150)


@every_isolation
@pytest.mark.parametrize("part", ROOM_FOR_ONE)
def test_the_last_room_goes_to_one_caller(db, weir_dsn, isolation, part):
    def admit(db):
        return db.call("try_admit", ROOM_FOR_ONE[part])

    # The rows exist beforehand, so that the rival waits for their locks and not for an insert.
    db.call("settle_admission", admit(db).ticket, 0, {"tpm": 0} if part == "rate" else None)
    assert [answer.ok for answer in collide(weir_dsn, admit, admit, isolation)] == [True, False]


@every_isolation
def test_one_idempotency_key_admits_once(weir_dsn, taken, isolation):
    def admit(db):
        return db.call("admit", request(), idempotency_key="k")

    first, second = collide(weir_dsn, admit, admit, isolation)
    assert second == first._replace(replayed=True)
    assert taken() == (900, {"rpm": 1, "tpm": 100}, {"streams": 1})


@every_isolation
def test_hits_are_given_back_once(db, weir_dsn, taken, isolation):
    ticket, _ = (db.call("admit", {"rates": [rate("tpm", 200, 100)]}).ticket for _ in range(2))

    def settle(db):
        return db.call("settle_admission", ticket, costs={"tpm": 10}).replayed

    assert collide(weir_dsn, settle, settle, isolation) == (False, True)
    assert taken()[1] == {"tpm": 110}


@every_isolation
def test_a_crowd_that_lists_its_keys_in_any_order_adds_up(db, weir_dsn, taken, isolation):
    def work(db, index):
        asked = request(50, rpm=5, slots=8)
        asked["rates"] = asked["rates"][:: 1 if index % 2 else -1]
        admitted = db.call("try_admit", asked, idempotency_key=str(index))
        return admitted.ok and db.call("settle_admission", admitted.ticket, 7, {"tpm": 9}).ok

    assert sum(race(weir_dsn, 8, work, isolation)) == 5
    assert taken() == (965, {"rpm": 5, "tpm": 45}, {})
    assert db.call_rows("verify_credits") == []
