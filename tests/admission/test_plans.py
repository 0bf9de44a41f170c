"""Named plans: defining them, subscribing to them, and meeting their limits."""

from datetime import UTC, datetime
from decimal import Decimal

import pytest

from pgweir import AdmissionDenied, UsageRecord
from tests.support import collide, every_isolation, raises

FREE = {
    "name": "free",
    "allowances": {"default": {"amount": 100}},
    "budgets": [{"max": 40, "every": "1 day"}],
    "rates": {"requests": {"max_hits": 2, "per": "1 minute"}},
    "values": {"seats": 1},
}
PRO = {
    "name": "pro",
    "allowances": {"default": {"amount": 1000, "overage_max": 500}, "images": {"amount": 5}},
    "budgets": [{"each": "key:", "max": 300}],
    "rates": {
        "requests": {"max_hits": 3, "per": "1 minute", "each": "key:"},
        "tokens": {"max_hits": 100, "per": "1 minute"},
    },
    "slots": {"streams": {"max": 4}},
    "values": {"seats": 9},
}


def day(text):
    return datetime.fromisoformat(f"2021-{text}").replace(tzinfo=UTC)


@pytest.fixture(autouse=True)
def plans(db, weir_clock):
    weir_clock.set(day("01-10"))
    db.call("define_plan", FREE), db.call("define_plan", PRO)
    yield
    assert db.call_rows("verify_credits") == []


def admit(db, amount=1, spender=("key:1",), **costs):
    credits = {"owner": "u", "amount": amount, "spender": spender}
    return db.call("try_admit", {"credits": credits, "costs": costs})


def refused_by(answer):
    return [denial.get("name", denial["code"]) for denial in answer.denials]


def terms(db):
    """The balances, the budgets and the seats."""
    budgets = db.rows("select spender, max, used from weir.list_budgets('u') order by 1")
    balances = [db.call("credit_balance", "u", bucket) for bucket in ("default", "images")]
    return balances, budgets, db.call("plan_value", "u", "seats")


def sweep(db):
    db.run("call weir.sweep()")


def test_an_admission_meets_the_rates_and_slots_of_the_plan(db):
    db.call("subscribe", "u", "pro")
    assert refused_by(admit(db, tokens=101)) == ["tokens"]
    first = admit(db, tokens=90)
    assert [(r["name"], r["remaining"]) for r in first.limits] == [("requests", 2), ("tokens", 10)]
    db.call("settle_admission", first.ticket, costs={"tokens": 5})
    assert [refused_by(admit(db, tokens=40)) for _ in range(3)] == [[], [], ["requests", "tokens"]]
    assert [refused_by(admit(db, spender=["key:2"])) for _ in range(3)] == [[], [], ["streams"]]
    assert refused_by(db.call("check_admission", {"credits": {"owner": "u"}})) == ["streams"]


def test_a_cost_may_name_any_plans_rate_but_no_other(db):
    db.call("subscribe", "u", "free")
    ticket = admit(db, tokens=500).ticket
    db.call("define_plan", PRO | {"rates": {}})
    assert db.call("settle_admission", ticket, costs={"tokens": 9}).ok
    with raises("22023", "unknown_key"):
        admit(db, token=1)


def test_each_spender_has_a_budget_that_counts_what_it_spent_before(db):
    db.call("add_credits", "u", 50), db.call("deduct_credits", "u", 50, spender=["t", "key:1"])
    db.call("subscribe", "u", "pro")
    assert not db.call("check_deduction", "u", 251, spender=["t", "key:1", "x"]).ok
    assert refused_by(admit(db, 301, ["key:2"])) == ["budget_exceeded"]
    assert admit(db, 200, ["key:2"]).ok and not admit(db, 101, ["key:2"]).ok
    db.call("deduct_credits", "u", 7, spender=["key:2"]), db.call("deduct_credits", "u", 400)
    assert terms(db)[1] == [(["key:2"], 300, 7), (["t", "key:1"], 300, 50)]


def test_there_and_back_changes_nothing(db):
    db.call("subscribe", "u", "free")
    db.call("deduct_credits", "u", 30, spender=["key:1"])
    db.call("set_credits", "u", -9, allow_overdraft=True)
    before = terms(db), db.call("find_allowance", "u")
    db.call("subscribe", "u", "pro")
    assert terms(db) == ([891, 5], [(["key:1"], 300, 30)], 9)
    db.call("unsubscribe", "u", on_change="keep_usage")
    assert terms(db) == ([-9, 0], [], None)
    db.call("subscribe", "u", "free")
    assert (terms(db), db.call("find_allowance", "u")) == before


@pytest.mark.parametrize(("plan", "spender"), [("free", []), ("pro", ["key:1"])])
def test_a_budget_that_was_cleared_comes_back_cleared(db, plan, spender):
    every = "1 month" if spender else "1 day"
    db.call("subscribe", "u", plan)
    forgotten = db.call("deduct_credits", "u", 30, spender=["key:1"])
    db.call("clear_budget", "u", spender, every)
    db.call("deduct_credits", "u", 4, spender=["key:1"])
    db.call("unsubscribe", "u", on_change="keep_usage"), db.call("subscribe", "u", plan)
    assert db.column("select used from weir.list_budgets('u')") == [4]
    db.call("refund_credits", "u", forgotten.entry_id)
    assert db.column("select used from weir.list_budgets('u')") == [4]


@pytest.mark.parametrize("is_kept", [True, False])
def test_a_watch_waits_for_its_budget_and_can_be_removed_meanwhile(db, is_kept):
    watch = "u", [], Decimal("0.5"), "warn", "1 day"
    db.call("subscribe", "u", "free"), db.call("watch_budget", *watch)
    db.call("subscribe", "u", "pro")
    assert is_kept or db.call("unwatch_budget", *watch)
    db.call("subscribe", "u", "free"), db.call("deduct_credits", "u", 20)
    assert db.column("select job from weir.jobs") == ["warn"] * is_kept


@pytest.mark.parametrize("on_change", ["keep_usage", "next_period", "reset"])
def test_events_that_come_twice_or_late_change_nothing(db, on_change):
    events = [("free", day("01-08")), ("pro", day("01-09")), ("free", day("01-09"))]
    assert all(db.call("subscribe", "u", *event, on_change) for event in events)
    db.call("deduct_credits", "u", 10)
    before = db.call("credit_summary", "u")
    assert not any(db.call("subscribe", "u", *event, on_change) for event in events)
    assert not db.call("unsubscribe", "u", day("01-08"))
    assert db.call("credit_summary", "u") == before
    assert db.column("select plan from weir.subscription_changes") == ["free", "pro", "free"]


def test_a_late_subscription_does_not_undo_its_own_cancellation(db):
    db.call("unsubscribe", "u", day("01-09"))
    assert not db.call("subscribe", "u", "pro", day("01-08"))


def test_a_providers_clock_that_is_ahead_gives_no_second_allowance(db, weir_clock):
    db.call("subscribe", "u", "pro", day("01-10 00:01"), "reset")
    db.call("deduct_credits", "u", 10)
    weir_clock.advance("1 hour")
    assert db.call("credit_balance", "u") == 990


def test_a_change_waits_for_the_period_also_when_its_plan_is_defined_again(db, weir_clock):
    db.call("subscribe", "u", "free"), db.call("subscribe", "u", "pro", on_change="next_period")
    db.call("define_plan", PRO | {"budgets": [{"max": 50}]}, "keep_usage"), sweep(db)
    assert db.row("select * from weir.subscriptions")[1:4] == ("free", "pro", day("02-10"))
    assert terms(db) == ([100, 0], [([], 40, 0)], 1)
    weir_clock.set(day("02-10"))
    assert terms(db)[::2] == ([1000, 5], 9)
    assert [db.call("try_deduct_credits", "u", n).ok for n in (51, 50)] == [False, True]


def test_unsubscribing_lasts_out_the_period(db, weir_clock):
    db.call("subscribe", "u", "free"), db.call("unsubscribe", "u")
    assert terms(db) == ([100, 0], [([], 40, 0)], 1)
    with raises("22023", "plan_in_use"):
        db.call("drop_plan", "free")
    weir_clock.set(day("02-10")), sweep(db)
    assert (terms(db), db.call("drop_plan", "free")) == (([0, 0], [], None), True)
    with raises("22023", "unknown_plan"):
        db.call("subscribe", "u", "free")


@pytest.mark.parametrize("on_change", ["next_period", "keep_usage"])
def test_defining_again_locks_no_owner_and_the_sweep_carries_it(db, connect, weir_clock, on_change):
    db.call("subscribe", "u", "free")
    dearer = {"allowances": {"default": {"amount": 70}}, "budgets": [], "values": {"seats": 2}}
    with (other := connect()).transaction():
        other.call("deduct_credits", "u", 1)
        assert db.call("define_plan", FREE | dearer, on_change) == ("free", 2, True)
        sweep(db)
    assert terms(db) == ([99, 0], [([], 40, 1)], 2)
    sweep(db)
    assert terms(db)[:2] == (
        ([69, 0], []) if on_change == "keep_usage" else ([99, 0], [([], 40, 1)])
    )
    weir_clock.set(day("02-10")), sweep(db)
    assert terms(db) == ([70, 0], [], 2)
    assert not db.call("define_plan", FREE | dearer).changed


def test_an_owners_own_terms_override_the_plans_until_they_are_removed(db, weir_clock):
    db.call("subscribe", "u", "free")
    for function, *arguments in [("cancel_allowance", "u"), ("remove_budget", "u", [], "1 day")]:
        with raises("22023", "set_by_plan"):
            db.call(function, *arguments)
    db.call("set_allowance", "u", 7), db.call("set_budget", "u", [], 5, "1 day")
    db.call("subscribe", "u", "pro"), db.call("subscribe", "u", "free")
    assert terms(db) == ([7, 0], [([], 5, 0)], 1)
    db.call("cancel_allowance", "u"), db.call("remove_budget", "u", [], "1 day")
    weir_clock.set(day("02-10"))
    assert terms(db) == ([100, 0], [([], 40, 0)], 1)


def test_a_bad_plan_lists_every_problem_and_changes_nothing(db):
    db.call("configure_money", "usd", "USD", 2)
    bad = {
        "allowances": {
            "default": {"amount": -1, "every": "1,5 days"},
            "usd": {"amount": 5},
            "x": 1,
        },
        "budgets": [{"max": 1, "each": "k"}, {"max": 1.5, "each": "key:", "time_zone": "CET"}],
        "rates": {"a b": {"max_hits": 1}},
        "slots": {"streams": {"max": 0}},
        "value": {},
    }
    with raises("WR102", "invalid_definition") as error:
        db.call("define_plan", FREE | bad)
    assert [problem["path"] for problem in error.detail["problems"]] == [
        *("allowances.default.amount", "allowances.default.every", "allowances.usd.amount"),
        *("allowances.x", "budgets[1]", "budgets[1].max", "budgets[1].time_zone", "rates.a b"),
        *("rates.a b.per", "slots.streams.max", "value"),
    ]
    assert db.value("select definition from weir.plans where plan = 'free'") == FREE


def test_closing_an_owner_ends_all_and_loses_no_reported_work(db, weir_clock):
    db.call("subscribe", "u", "pro"), db.call("watch_credits", "u", 50, "top_up")
    db.call("add_credits", "u", 3), db.call("add_credits", "u", 9, starts_at=day("01-20"))
    ticket = admit(db, 100).ticket
    db.call("report_usage", ticket, 20), db.call("close_owner", "u")
    settled = db.call("settle_admission", ticket, 25)
    weir_clock.set(day("03-01")), sweep(db)
    assert (settled.charged + settled.unpaid, terms(db)[1:]) == (25, ([], None))
    assert (terms(db)[0], db.rows("select from weir.jobs")) == ([0, 0], [])


@every_isolation
@pytest.mark.parametrize(
    ("limit", "refusal"),
    [
        ({"rates": {"r": {"max_hits": 1, "per": "1 day", "each": "key:"}}}, "r"),
        ({"slots": {"s": {"max": 1}}}, "s"),
        ({"budgets": [{"max": 1, "each": "key:"}]}, "budget_exceeded"),
    ],
    ids=["rate", "slot", "budget"],
)
def test_no_race_passes_a_limit_of_the_plan(db, weir_dsn, isolation, limit, refusal):
    db.call("define_plan", {"name": "one", "allowances": FREE["allowances"]} | limit)
    db.call("subscribe", "u", "one")
    first, second = collide(weir_dsn, admit, admit, isolation)
    assert (first.ok, refused_by(second)) == (True, [refusal])


@every_isolation
def test_an_older_event_that_races_a_newer_one_is_stale(db, weir_dsn, isolation):
    def deliver(plan, at):
        return lambda racer: racer.call("subscribe", "u", plan, day(at))

    db.call("add_credits", "u", 1)
    applied = collide(weir_dsn, deliver("pro", "01-09"), deliver("free", "01-08"), isolation)
    assert (applied, db.call("credit_balance", "u")) == ((True, False), 1001)


def test_python_has_money_in_decimals(weir, weir_clock):
    weir.configure_money("usd", "USD", 2)
    money = {"amount": Decimal("12.50"), "overage_max": 3, "currency": "USD"}
    weir.define_plan(PRO | {"allowances": {"usd": money}})
    weir.subscribe("u", "pro")
    wallet = weir.money("u", "USD", "usd")
    wallet.add(Decimal(1), category="paid", priority=60)
    usage = UsageRecord("u", Decimal("14.25"), bucket="usd", currency="USD")
    assert [(r.requested, r.balance) for r in weir.record_usage_batch([usage])] == [(-14.25, 0)]
    with weir.admit(wallet, costs={"tokens": 100}), pytest.raises(AdmissionDenied) as refusal:
        weir.admit(wallet)
    assert [denial.name for denial in refusal.value.denials] == ["tokens"]

    summary = weir.credit_summary("u").buckets["usd"]
    assert (summary.allowance, summary.allowance.overage) == (wallet.allowance(), Decimal("0.75"))
    weir.close_books(until := weir_clock.advance("1 day"))
    lines = weir.credit_movements(day("01-01"), until, "usd")
    assert [str(line.amount) for line in lines[:4]] == ["0.00", "1.00", "12.50", "0.75"]
    assert (weir.books_closed_until(), [p.plan for p in weir.plans()]) == (until, ["free", "pro"])


def test_money_in_a_plan_file_keeps_every_digit(weir, tmp_path):
    weir.configure_money("usd", "USD", 9)
    text = 'name = "p"\nallowances.usd = { amount = 123456789.123456789, currency = "USD" }'
    (tmp_path / "p.toml").write_text(text)
    weir.define_plan(tmp_path / "p.toml"), weir.subscribe("u", "p")
    assert weir.money("u", "USD", "usd").balance() == Decimal("123456789.123456789")


@pytest.mark.parametrize("by", ["subscribe", "set_allowance"])
def test_a_payment_that_arrives_after_the_renewal_gives_no_second_allowance(db, weir_clock, by):
    def pay(at):
        if by == "subscribe":
            return db.call("subscribe", "u", "pro", at, "reset")
        return db.call("set_allowance", "u", 1000, anchor=at, on_change="reset", overage_max=500)

    pay(day("01-10"))
    weir_clock.set(day("02-11"))
    db.call("deduct_credits", "u", 1500), pay(day("02-10"))
    assert not db.call("check_deduction", "u", 1).ok


def test_a_late_cancellation_ends_the_period_in_which_it_was_made(db, weir_clock):
    db.call("subscribe", "u", "pro")
    weir_clock.set(day("02-10 00:01"))
    db.call("unsubscribe", "u", day("02-09 23:59"))
    assert terms(db) == ([0, 0], [], None)


def test_a_cancellation_that_waits_still_shows_the_overage(db):
    db.call("subscribe", "u", "pro"), db.call("unsubscribe", "u")
    db.call("deduct_credits", "u", 1200)
    allowance = db.call("find_allowance", "u")
    assert (allowance.overage, allowance.next_amount) == (200, 0)


def test_new_terms_begin_with_the_next_period_whatever_comes_between(db, weir_clock):
    db.call("subscribe", "u", "free")
    db.call("define_plan", FREE | {"allowances": {"default": {"amount": 70}}})
    assert db.call("subscribe", "u", "free") and db.call("credit_balance", "u") == 100
    weir_clock.set(day("02-11"))
    assert "changed plans" in db.call("check_health").message
    sweep(db)
    assert (db.call("credit_balance", "u"), db.call_rows("check_health")) == (70, [])


def test_a_batch_of_usage_answers_in_decimals_for_a_currency_without_them(weir):
    weir.configure_money("yen", "JPY", 0)
    usages = [UsageRecord("u", Decimal(5), bucket="yen", currency="JPY"), UsageRecord("u", 5)]
    assert [type(r.balance) for r in weir.record_usage_batch(usages)] == [Decimal, int]


@pytest.mark.parametrize("spender", ["key:1", "équipe:1", "ключ:1", "a key:1"])
def test_an_owners_keys_are_found_whatever_its_spenders_are_called(db, spender):
    each = spender.rstrip("1")
    db.call(
        "define_plan",
        {"name": "p", "rates": {"calls": {"max_hits": 9, "per": "1 hour", "each": each}}},
    )
    db.call("subscribe", "u", "p"), db.call("add_credits", "u", 5)
    admitted = db.call("admit", {"credits": {"owner": "u", "spender": [spender]}})
    assert db.call("find_limit_keys", of_owner="u") == [admitted.limits[0]["key"]]


def test_a_bucket_loses_its_rule_with_its_last_allowance_watch(db):
    def is_watched():
        return db.value(
            "select rules -> 'default' ? 'allowance_watches' from weir_private.credit_owners"
        )

    db.call("set_allowance", "u", 10)
    for job in "ab":
        db.call("watch_allowance", "u", 1, job)
    assert (db.call("unwatch_allowance", "u", 1, "a"), is_watched()) == (True, True)
    assert (db.call("unwatch_allowance", "u", 1, "b"), is_watched()) == (True, False)
