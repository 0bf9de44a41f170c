import asyncio
import pickle
from decimal import Decimal

import pytest

from pgweir import (
    AdmissionDenied,
    AsyncWeir,
    BudgetExceeded,
    InsufficientCredits,
    InvalidArgument,
    LeaseHeld,
    Weir,
)
from tests.support import wait_until, waiters_for


@pytest.fixture
def weir(weir_dsn, weir_clock):
    with Weir(weir_dsn) as client:
        client.credits("org").add(1000)
        yield client


def admit(weir, form="admit", **options):
    tpm = weir.rate_limit("tpm", 150, "1 minute")
    return getattr(weir, form)(
        weir.credits("org"), 100, rates=[(tpm, 100)], leases={"streams": 1}, **options
    )


def code_of(action):
    with pytest.raises(InvalidArgument) as caught:
        action()
    return caught.value.code


def test_a_block_settles_even_after_an_exception(weir, taken):
    with pytest.raises(ZeroDivisionError), admit(weir, description="chat") as ticket:
        assert ticket.limits[0].remaining == 50
        ticket.used += 7
        ticket.set_cost("tpm", 9)
        for bad in (-1, 1.5, Decimal(1), 2**63):
            code_of(lambda: setattr(ticket, "used", bad))  # noqa: B023
        assert code_of(lambda: ticket.set_cost("other", 1)) == "unknown_key"
        code_of(lambda: ticket.set_cost("tpm", 2**60))
        raise ZeroDivisionError
    assert (ticket.settled.charged, taken()) == (7, (993, {"tpm": 9}, {}))
    assert weir.credits("org").statement()[-1].description == "chat"
    assert code_of(ticket.__enter__) == "ticket_settled"


def test_a_refusal_has_its_denials_and_limits(weir):
    with admit(weir) as ticket, pytest.raises(AdmissionDenied) as caught:
        admit(weir)
    refusal = pickle.loads(pickle.dumps(caught.value))
    assert [denial.key for denial in refusal.denials] == ["tpm", "streams"]
    assert (refusal.code, refusal.limits) == ("rate_limited", ticket.limits)
    assert refusal.retry_at == ticket.expires_at
    assert admit(weir, "try_admit") == admit(weir, "check_admission")
    assert not admit(weir, "try_admit")


def test_a_ticket_is_settled_by_hand(weir, taken):
    admitted = admit(weir, "try_admit")
    assert weir.extend_admission(admitted.ticket, "1 hour").expires_at > admitted.expires_at
    assert weir.settle_admission(admitted.ticket, 5, {"tpm": 6}).balance == 995
    assert taken() == (995, {"tpm": 6}, {})


@pytest.mark.parametrize(("budget", "error"), [(400, BudgetExceeded), (9999, InsufficientCredits)])
def test_an_overrun_takes_what_it_can_and_raises(weir, taken, budget, error):
    weir.credits("org").set_budget(["key"], budget)
    with pytest.raises(error) as caught, admit(weir, spender=["key"]) as ticket:
        ticket.used = 1200
    assert caught.value.details["unpaid"] == 1200 - min(budget, 1000)
    assert taken() == (1000 - min(budget, 1000), {"tpm": 100}, {})


def test_no_block_runs_on_a_ticket_that_would_not_pay(weir, weir_clock, taken):
    with admit(weir, idempotency_key="k"):
        assert code_of(admit(weir, idempotency_key="k").__enter__) == "ticket_in_use"
        assert taken()[0] == 900
    assert code_of(admit(weir, idempotency_key="k").__enter__) == "ticket_settled"
    assert code_of(lambda: weir.admit(description="x" * 1001)) == "text_too_long"


def test_money_is_exact(weir, db):
    db.call("configure_money", "usd", "USD", 6)
    wallet = weir.money("org", currency="USD", bucket="usd")
    wallet.add(Decimal(1))
    with weir.admit(wallet, Decimal("0.5")) as ticket:
        for _ in range(376):
            ticket.used += Decimal("3.75e-8")
        for bad in (Decimal("1e30"), Decimal("1e-99999"), 0.1, Decimal("NaN")):
            code_of(lambda: setattr(ticket, "used", bad))  # noqa: B023
    assert ticket.settled.balance == wallet.balance() == Decimal("0.999985")


def test_a_rollback_gives_nothing_back(weir, db, taken):
    with pytest.raises(Exception, match="division"), db.transaction():  # noqa: SIM117
        with admit(weir.using(db)) as ticket:
            ticket.used = 3
            db.run("select 1 / 0")
    assert taken() == (997, {"tpm": 100}, {})


def test_blocks_are_kept_alive(weir, weir_clock, db):
    with admit(weir, ttl="0.1 seconds") as ticket, weir.lease("solo", "0.1 seconds") as held:
        first = ticket.expires_at
        weir_clock.advance("0.05 seconds")
        wait_until(lambda: ticket.expires_at > first)
        wait_until(lambda: db.value("select min(expires_at) from weir.leases") > first)
        with pytest.raises(LeaseHeld), weir.lease("solo", "1 minute"):
            pass
        weir.break_lease("solo")
        wait_until(lambda: held.lost)


def test_a_lease_block_frees_its_slot(weir, taken):
    lease = weir.lease("solo", "1 minute")
    with pytest.raises(ZeroDivisionError), lease:
        assert taken()[2] == {"solo": 1}
        raise ZeroDivisionError
    assert taken()[2] == {}
    assert code_of(lease.__enter__) == "lease_in_use"


def test_a_cancelled_block_is_settled(weir, weir_dsn, taken):
    async def work(client, started):
        async with client.lease("solo", "1 minute"), admit(client) as ticket:
            ticket.used = 4
            started.set()
            await asyncio.Event().wait()

    async def main():
        async with AsyncWeir(weir_dsn) as client:
            task = asyncio.create_task(work(client, started := asyncio.Event()))
            await started.wait()
            while task.cancel():
                await asyncio.sleep(0)
            assert task.cancelled()

    asyncio.run(main())
    assert taken() == (996, {"tpm": 100}, {})


def test_a_task_cancelled_while_it_is_admitted_keeps_nothing(weir, weir_dsn, connect, db, taken):
    async def work(client):
        async with admit(client):
            pytest.fail("the body ran")

    async def main():
        async with AsyncWeir(weir_dsn) as client:
            with (rival := connect()).transaction():
                rival.call("deduct_credits", "org", 1)
                task = asyncio.create_task(work(client))
                await asyncio.to_thread(wait_until, lambda: waiters_for(db, rival))
                task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task

    asyncio.run(main())
    assert taken() == (999, {}, {})


def test_the_wrong_kind_of_with_keeps_nothing(weir, weir_dsn, taken):
    for block in (admit(weir), weir.lease("solo", "1 minute")):
        assert code_of(lambda: asyncio.run(block.__aenter__())) == "wrong_kind_of_with"  # noqa: B023
    assert code_of(admit(AsyncWeir(weir_dsn)).__enter__) == "wrong_kind_of_with"
    assert taken() == (1000, {}, {})


def last_notes(weir):
    line = weir.credits("org").statement()[-1]
    return line.description, line.metadata


@pytest.mark.parametrize("key", [None, "request:1"])
@pytest.mark.parametrize("amount", [0, 5])
def test_the_notes_of_an_admission_reach_its_entry(weir, amount, key):
    notes = {"description": "chat", "metadata": {"a": 1}}
    admitted = weir.try_admit(weir.credits("org"), amount, idempotency_key=key, **notes)
    weir.settle_admission(admitted.ticket, 3)
    assert last_notes(weir) == ("chat", {"a": 1})


@pytest.mark.parametrize("amount", [0, 5])
def test_a_settlement_does_not_bring_redacted_notes_back(weir, amount):
    with weir.admit(weir.credits("org"), amount, description="Ann", metadata={"a": 1}) as ticket:
        ticket.used = 3
        assert (weir.redact_credits("other"), weir.redact_credits("org")) == (0, 1)
    assert last_notes(weir) == (None, None)


def test_a_ticket_takes_new_notes_but_none_that_would_stop_the_charge(weir):
    with admit(weir, description="chat", metadata={"a": 1}) as ticket:
        ticket.used = 3
        ticket.description += " ended"
        ticket.metadata = {**ticket.metadata, "b": 0.5}
        for bad in ("x" * 1001, "\0", 7):
            code_of(lambda: setattr(ticket, "description", bad))  # noqa: B023
        for bad in ({"a": "x" * 16384}, {"a": [1e300] * 60}, {"a": object()}, "text"):
            code_of(lambda: setattr(ticket, "metadata", bad))  # noqa: B023
        with pytest.raises(TypeError):
            ticket.metadata["c"] = 1
    assert last_notes(weir) == ("chat ended", {"a": 1, "b": 0.5})


def test_a_spender_is_read_as_in_a_deduction(weir):
    credits = weir.credits("org")
    credits.set_budget([7], 10)
    assert [d.code for d in weir.try_admit(credits, 50, spender=[7]).denials] == ["budget_exceeded"]
    for unordered in ({"7", "key"}, {"7": "key"}, "7"):
        with pytest.raises(InvalidArgument, match="spender"):
            weir.try_admit(credits, 50, spender=unordered)


@pytest.mark.parametrize("allowed", [True, False])
def test_a_scopes_word_on_overdraft_is_not_ignored(weir, allowed):
    with pytest.raises(InvalidArgument, match="allow_overdraft"):
        weir.try_admit(weir.credits("org").allow_overdraft(allowed), 5)
