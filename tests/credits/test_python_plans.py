"""Allowances and budgets through the Python clients, on credits and on money alike."""

import asyncio
import pickle
from datetime import timedelta
from decimal import Decimal, localcontext

import pytest

from pgweir import AsyncWeir, BudgetExceeded, Change, InsufficientCredits, InvalidArgument

KEY = ["team:1", "key:9"]


@pytest.fixture(params=[1, Decimal("0.01")], ids=["credits", "money"])
def unit(request):
    return request.param


@pytest.fixture
def bucket(weir, unit):
    if unit == 1:
        return weir.credits("org", "api")
    weir.configure_money("api", "USD", 2)
    return weir.money("org", "USD", "api")


def said(amount, unit):
    """The amount as a message gives it."""
    return f"{amount}" if unit == 1 else f"{amount * unit} USD"


def test_an_allowance_is_set_read_and_cancelled(bucket, unit):
    assert bucket.allowance() is None
    bucket.set_allowance(50 * unit, rollover_max=20 * unit, time_zone="Europe/Berlin")
    bucket.deduct(40 * unit)
    with pytest.raises(InsufficientCredits) as caught:
        bucket.deduct(30 * unit)
    assert caught.value.retry_at == bucket.allowance().period_end
    assert [denial.details["available"] for denial in caught.value.denials] == [10 * unit]

    bucket.set_allowance(200 * unit, rollover_max=20 * unit)
    plan = bucket.allowance()
    assert (plan.used, plan.remaining, plan.rollover_max) == (40 * unit, 160 * unit, 20 * unit)
    assert (plan.every, plan.time_zone) == ("1 month", "Europe/Berlin")
    assert [bucket.cancel_allowance(), bucket.cancel_allowance()] == [True, False]
    assert (bucket.allowance(), bucket.balance()) == (None, 160 * unit)


@pytest.mark.parametrize("style", ["postgres", "sql_standard", "iso_8601"])
def test_a_period_is_read_back_without_loss(weir, db, style):
    periods = ["1 minute 0.5 seconds", "10 hours", "30 days", "1 month", "1 year 2 months 3 days"]
    with db.transaction():
        db.execute(f"set local intervalstyle = {style}")
        credits = weir.using(db).credits("org")
        for every in periods:
            credits.set_budget([], 10, every)
        assert sorted(budget.every for budget in credits.budgets()) == sorted(periods)
        assert all(credits.remove_budget(b.spender, b.every) for b in credits.budgets())
        assert not credits.remove_budget([])


@pytest.mark.parametrize("verb", ["deduct", "modify", "hold", "transfer"])
def test_every_spend_meets_the_budgets(bucket, unit, verb):
    def spend(amount):
        arguments = {"modify": [-amount], "transfer": ["other", amount]}.get(verb, [amount])
        return getattr(bucket, verb)(*arguments, spender=KEY)

    bucket.add(120 * unit)
    bucket.set_budget(KEY[:1], 100 * unit)
    bucket.set_budget(KEY, 30 * unit, timedelta(days=1))
    spend(25 * unit)
    message = f"take {said(10, unit)}, but .* of {said(30, unit)}"
    with pytest.raises(BudgetExceeded, match=message) as caught:
        spend(10 * unit)
    error, (team, key) = pickle.loads(pickle.dumps(caught.value)), bucket.budgets()
    assert (error.spender, error.max, error.used + error.held) == (KEY, 30 * unit, 25 * unit)
    assert (error.retry_at, team.used + team.held) == (key.period_end, 25 * unit)

    check = bucket.check(99 * unit, spender=KEY)
    assert [d.code for d in check.denials] == [*["budget_exceeded"] * 2, "insufficient_credits"]
    assert bucket.check(5 * unit, spender=KEY).denials == []


@pytest.mark.parametrize(
    ("balance", "budget", "refusal"), [(100, 30, BudgetExceeded), (30, 100, InsufficientCredits)]
)
def test_a_block_that_overruns_raises_what_stopped_it(bucket, unit, balance, budget, refusal):
    bucket.add(balance * unit)
    bucket.set_budget(KEY, budget * unit)
    with pytest.raises(refusal) as caught, bucket.hold(10 * unit, spender=KEY) as hold:
        hold.used += 45 * unit
    assert (caught.value.details["unpaid"], hold.captured.requested) == (15 * unit, -30 * unit)
    assert [denial.code for denial in caught.value.denials] == [refusal.code]
    assert bucket.statement()[-1].spender == hold.spender == KEY


def test_a_capture_has_its_own_notes_and_can_be_refunded(bucket, unit):
    grant = bucket.add(100 * unit)
    hold = bucket.hold(50 * unit, description="estimate")
    assert (hold.amount, bucket.available()) == (50 * unit, 50 * unit)
    paid = bucket.capture(hold.hold_id, 20 * unit, "answer", metadata={"amount": 1.5, "n": 2})
    line = bucket.statement(newest_first=True)[0]
    assert (line.amount, line.description) == (-20 * unit, "answer")
    assert repr(line.metadata) == "{'n': 2, 'amount': 1.5}"
    assert bucket.refund(paid.entry_id, 5 * unit).balance == 85 * unit
    assert bucket.revoke(grant.entry_id, 10 * unit).balance == 75 * unit
    assert bucket.release(bucket.hold(unit).hold_id).balance == 75 * unit
    assert [(g.entry_id, g.amount) for g in bucket.grants()] == [(grant.entry_id, 100 * unit)]


def test_reports(bucket, unit, weir, weir_clock):
    since = weir_clock.now()
    grant = bucket.add(30 * unit, expires_at=since + timedelta(days=1))
    bucket.add(100 * unit)
    paid = bucket.deduct(50 * unit, "Ann's", spender=KEY, metadata={"m": "xl"}, idempotency_key=7)
    (line,) = bucket.usage(since, by="spender", every="1 month", time_zone="Asia/Tokyo")
    assert (line.spender, line.amount, repr(line.entries)) == (KEY, 50 * unit, "1")
    assert [line.value for line in bucket.usage(since, by="m")] == ["xl"]
    assert (bucket.find(7).entry_id, bucket.find(8)) == (paid.entry_id, None)
    assert [(d.grant_id, d.amount) for d in bucket.draws(paid.entry_id)] == [
        (grant.entry_id, -30 * unit)
    ]
    assert (weir.redact_credits("org"), weir.redact_actor(7)) == (1, 0)
    assert bucket.statement()[-1].description is None
    with pytest.raises(InvalidArgument, match="nowhere"):
        weir.redact_subject("nowhere", 7)


def test_watches_and_a_line_of_credit(bucket, unit, db):
    bucket.add(100 * unit)
    bucket.set_minimum_balance(-20 * unit)
    bucket.set_budget(KEY, 200 * unit)
    bucket.watch(10 * unit, "top_up")
    bucket.watch_budget(KEY, 0.6, "warn")
    bucket.deduct(90 * unit, spender=KEY)
    assert db.column("select job from weir.jobs") == []
    assert bucket.deduct(30 * unit, spender=KEY).balance == -20 * unit
    assert db.column("select job from weir.jobs order by job") == ["top_up", "warn"]
    assert bucket.unwatch(10 * unit, "top_up") and bucket.unwatch_budget(KEY, 0.6, "warn")
    bucket.set_minimum_balance(None)
    assert bucket.check(unit).minimum_balance == 0


def test_a_batch_meets_the_budgets(weir):
    weir.credits("org").add(100)
    weir.credits("org").set_budget([7], 10)
    changes = [Change("org", -10, spender=[7]), Change("org", -1, spender=("7", "key:9"))]
    with pytest.raises(BudgetExceeded, match="change 2: budget exceeded"):
        weir.modify_credits_batch(changes, atomic=True)
    first, second = weir.modify_credits_batch(changes)
    assert (first.denials, second.denials[0].code) == ([], "budget_exceeded")
    assert second.retry_at == weir.credits("org").budgets()[0].period_end


@pytest.mark.parametrize("spender", ["team:1", b"team", {"a", "b"}, 7, [None], [["a"]], ["k"] * 9])
def test_a_bad_spender_takes_nothing(weir, spender):
    credits = weir.credits("org")
    credits.add(10)
    for call in (
        lambda: credits.deduct(1, spender=spender),
        lambda: credits.hold(1, spender=spender),
        lambda: credits.check(1, spender=spender),
        lambda: credits.set_budget(spender, 1),
        lambda: weir.modify_credits_batch([Change("org", -1, spender=spender)]),
    ):
        with pytest.raises(InvalidArgument, match="spender"):
            call()
    assert (credits.available(), credits.budgets()) == (10, [])


def test_money_is_never_rounded_or_read_in_another_buckets_units(weir, db):
    weir.configure_money("usd", "USD", 2)
    wallet, points = weir.money("u", "USD", "usd"), weir.credits("u")
    wallet.add(Decimal("12345.67"))
    points.add(500)
    spent, held, tiny = points.deduct(200), points.hold(200), Decimal("0.001")
    for code, call in [
        ("wrong_bucket", lambda: wallet.refund(spent.entry_id, Decimal(1))),
        ("wrong_bucket", lambda: wallet.capture(held.hold_id, Decimal(1))),
        ("too_many_decimals", lambda: wallet.hold(tiny)),
        ("too_many_decimals", lambda: wallet.set_allowance(Decimal(1), rollover_max=tiny)),
        ("too_many_decimals", lambda: wallet.set_budget([], tiny)),
        ("currency_mismatch", lambda: weir.money("u", "EUR", "usd").transfer("v", Decimal(1))),
    ]:
        with pytest.raises(InvalidArgument) as caught:
            call()
        assert caught.value.code == code

    with localcontext(prec=3), wallet.hold(Decimal("1234.56")) as hold:
        hold.used = Decimal("1000.0001")  # Usage alone is rounded, and upwards.
        for bad in (-tiny, 0.5, Decimal("NaN"), Decimal("1e17"), Decimal(-1)):
            with pytest.raises(InvalidArgument, match="used"):
                hold.used = bad
    assert (str(hold.amount), str(wallet.balance())) == ("1234.56", "11345.66")
    with db.transaction():
        db.execute("set transaction read only")
        assert weir.using(db).money("u", "USD", "usd").check(Decimal(1))


def test_a_budget_fixes_the_scale_of_its_bucket(weir):
    weir.configure_money("usd", "USD", 2)
    weir.money("u", "USD", "usd").set_budget([], Decimal(5))
    with pytest.raises(InvalidArgument, match="are fixed"):
        weir.configure_money("usd", "USD", 0)


def test_the_async_client_has_the_same_calls(weir_dsn):
    async def main():
        async with AsyncWeir(weir_dsn) as weir:
            await weir.configure_money("default", "JPY", 0)
            wallet = weir.money("org", "JPY")
            await wallet.set_allowance(Decimal(500))
            await wallet.set_budget(KEY, Decimal(100))
            with pytest.raises(BudgetExceeded):
                async with wallet.hold(Decimal(50), spender=KEY) as hold:
                    hold.used = Decimal(150)
            return (await wallet.allowance()).remaining, (await wallet.budgets())[0].used

    assert repr(asyncio.run(main())) == "(Decimal('400'), Decimal('100'))"


def test_refusals_name_their_cause(bucket, unit):
    bucket.set_allowance(50 * unit)
    with pytest.raises(
        InsufficientCredits, match=f"another {said(50, unit)} cannot be transferred"
    ):
        bucket.transfer("other", 10 * unit)
    bucket.set_budget([], 5 * unit)
    with pytest.raises(BudgetExceeded, match="per 1 month is used"):
        bucket.deduct(10 * unit)
