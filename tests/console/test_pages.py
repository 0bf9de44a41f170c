"""What each page says."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from pgweir.console import limits, visits
from pgweir.console.diagrams import diagram
from pgweir.console.readers import Reader
from pgweir.contrib.console import Operator
from tests.jobs.support import claim, enqueue, finish
from tests.listings import quota


def says(words, *phrases):
    assert [phrase for phrase in phrases if phrase not in words] == [], words


@pytest.fixture
def customer(weir, weir_clock):
    weir_clock.set(datetime(2030, 3, 10, 12, tzinfo=UTC))
    weir.configure_money("default", "USD", 2)
    allowance = {"amount": "20.00", "overage_max": "5.00", "currency": "USD"}
    limits = {"rates": {"calls": {"max_hits": 1, "per": "1 hour", "each": "key:"}}}
    weir.define_plan({"name": "pro", "allowances": {"default": allowance}, **limits})
    weir.subscribe("org:1", "pro")
    wallet = weir.money("org:1", "USD")
    wallet.set_budget(["a"], Decimal(50)), wallet.set_budget(["key:9"], Decimal(3), every="1 day")
    wallet.deduct(Decimal(3), spender=["a"])
    ticket = weir.try_admit(wallet, Decimal(3), spender=["key:9"]).ticket
    weir.report_usage(ticket, Decimal("1.25"))


def test_a_customers_page_explains_a_refusal(customer, visitor):
    support = visitor(lambda request: Operator("cy"), time_zone="Asia/Tokyo")
    words = support.reads("customer", owner="org:1", amount="0.50", spender=" key:9 ")
    says(
        words,
        "On plan pro",
        "Available 14.00 USD Balance 17.00 USD Held 3.00 USD Minimum 0.00 USD",
        "Allowance: 20.00 USD per month",
        "Overage: 0.00 USD of at most 5.00 USD",
        "It would be refused",
        "Budget exceeded",
        "This lifts in 1 hour, at 2030-03-10 22:00:00 JST",
        "key:9 default 0.00 USD of 3.00 USD per day 3.00 USD full",
        "rate per hour 1 of 1 refusing",
        "key:9 default 3.00 USD 1.25 USD",
        "Mar 10 3.00 USD",
        "deduct -3.00 USD 17.00 USD a",
    )
    assert words.index("of 3.00 USD per day") < words.index("of 50.00 USD per month")
    says(support.reads("customer", owner="org:1", amount="1"), "get through", "with no spender")
    for typed in ({"spender": '["key:9"]'}, {"spender": "key:new", "cost:calls": "2"}):
        says(support.reads("customer", owner="org:1", amount="1", **typed), "It would be refused")
    says(support.reads("customer", owner="org:1", amount="1.234"), "decimal")
    says(support.reads("customer", owner="org:1 "), "Nothing has ever been stored")


def test_the_commands_print_the_same(customer, cli, weir):
    shown = " ".join(cli("owner", "show", "org:1").stdout.split())
    says(
        shown, "is on plan pro", "rate 1 hour 1 1 True", '["key:9"] 3.00 1.25', "deduct -3.00 17.00"
    )
    says(" ".join(cli("limits", "show", "key:9").stdout.split()), "rate 1 hour 1 1 True")
    (spent,) = (line for line in weir.credits("org:1").statement() if line.kind == "deduct")
    refund = "credits", "refund", "org:1", str(spent.entry_id), "1.00", "--currency", "USD"
    assert "+1.00 USD, balance 18.00 USD" in cli(*refund).stdout


def test_plans_and_books(customer, ann, weir, weir_clock):
    says(
        ann.reads("plans"),
        "pro 1 subscriber",
        "with overage up to 5.00 USD",
        "1 per hour, for each",
    )
    says(ann.reads("plan", plan="pro"), "org:1 pro")
    says(ann.reads("books", month="2030-03"), "can still change", "closing 17.00 USD")
    says(ann.reads("books", month="2030-03", bucket="other"), "had nothing in that month")
    weir.close_books(weir_clock.set(datetime(2030, 4, 1, tzinfo=UTC)))
    says(ann.reads("books", month="2030-03"), "2030-03 closed", "closing 17.00 USD")


def test_an_owner_with_only_a_hold_is_found_by_any_part(ann, weir):
    weir.credits("user:Holder").hold(7, allow_overdraft=True)
    for typed in ("user:H", "holder ", ""):
        says(ann.reads("customers", q=typed), "user:Holder -7")
    says(ann.reads("customer", owner="user:Holder"), "Held 7")
    says(ann.reads("customers", q="%"), "No owner's key contains")


def test_paging_misses_and_repeats_nothing(ann, db, weir):
    for n in range(100, 220):
        db.call("add_credits", f"o{n}", 1), db.call("add_credits", "z", 1, f"note{n}")
        db.call("spend_rate_limit", f"k{n}", 5, "1h"), db.call("enqueue_job", f"j{n}")
        db.call("set_periodic_job", f"s{n}", "j", "@daily")
    numbers = [str(n) for n in range(100, 220)]
    assert ann.walk("customers", r"o(\d+)", q="o") == numbers
    assert ann.walk("customers", r"o(\d+)", q="1") == [n for n in numbers if "1" in n]
    assert ann.walk("customer", r"\+1 \d+ note(\d+)", owner="z") == numbers[::-1]
    assert ann.walk("jobs", r"\bj(\d+) \d+ default") == numbers[::-1]
    assert ann.walk("limits", r"k(\d+)") == ann.walk("schedules", r"s(\d+)") == numbers


def test_a_search_that_stops_at_its_reach_says_so(ann, db, listings, monkeypatch):
    monkeypatch.setattr(visits, "REACH", 3)
    listings.define(active=quota(5, "user_id"))
    db.call("define_plan", {"name": "a"}), db.call("define_plan", {"name": "z"})
    for n in range(5):
        db.call("subscribe", f"o{n}", "z" if n == 4 else "a"), listings.add(n + 1)
        db.call("enqueue_job", f"j{n}"), db.call("spend_rate_limit", f"k{n}", 5, timedelta(1))
    for page, query, whole in [
        ("customers", {"q": "4"}, "o4"),
        ("jobs", {"job": "j0"}, "j0 1"),
        ("plan", {"plan": "z"}, "o4"),
        ("limits", {"key": "4"}, "k4"),
        ("plans", {}, "a 4 subscribers"),
        ("lifecycle", {"lifecycle": "listing"}, "draft 5"),
    ]:
        cut, read = ann.reads(page, **query), ann.reads(page, **query, all=1)
        assert ("Read them all" in cut, whole in cut) == (True, False), page
        assert ("Read them all" in read, whole in read) == (False, True), page


def test_a_job_is_shown_whole(ann, db, weir):
    error = 'Traceback:\n  File "app.py"\n    pay()\nCardError: declined\nSee the manual.\n'
    enqueue(db, "charge", [{"text": "x" * 500 + "END"}])
    finish(db, claim(db), "buried", error=error)
    weir.pause_queue("default")
    says(ann.reads("jobs"), "CardError: declined …", "435 more characters", "default is paused")
    says(ann.reads("job", job_id=1), "x" * 500 + "END", "Attempt 1 failed", "See the manual.")


def test_queues_groups_and_schedules_are_paused_and_cancelled(ann, db, weir):
    enqueue(db, "member", [{}], group_id=(group := db.call("open_job_group")))
    weir.set_periodic_job("s", "report", "@daily", max_delay="90 minutes")
    says(ann.ask("pause-queue", name="default")().words, "Paused queue", "default paused 1")
    says(ann.ask("resume-queue", name="default")().words, "Resumed queue default")
    says(ann.ask("pause-schedule", name="s")().words, "1 hour 30 minutes late paused")
    says(ann.ask("resume-schedule", name="s")().words, "00:00:00 UTC in")
    says(ann.ask("cancel-group", group_id=group)().words, "cancelled 0 of 1 1 cancelled")


def test_a_limit_says_whether_it_is_refusing(ann, db, weir, weir_clock):
    (
        weir.rate_limit("a:full", 10, "30 days").spend(10),
        weir.rate_limit("a:room", 10, "1 hour").spend(9),
    )
    overrun = weir.try_admit(rates=[(weir.rate_limit("a:overrun", 10, "1 hour"), 1)])
    weir.settle_admission(overrun.ticket, costs={"a:overrun": 25})
    weir.breaker("b:open", 1, "1 hour").record_failure(), db.call("record_failure", "b:sql", "1h")
    db.call("acquire_lease", "c:taken", "1h"), db.call("acquire_lease", "c:shared", "1h", 2)
    says(
        ann.reads("limits", key=":"),
        "per 30 days 10 of 10 refusing",
        "9 of 10 has room",
        "1 of 2 has room",
        "1 limit not known",
    )
    for page in ("", "limits?refusing=1"):
        assert ann.walk(page, r"\b[abc]:\w+") == ["a:full", "a:overrun", "b:open", "c:taken"]
    says(ann.ask("reset-limit", kind="breaker", key="b:open")().words, "is in use now")
    weir_clock.advance("2 hours")
    assert ann.walk("limits", r"\b[abc]:\w+") == ["a:full"]


def test_a_lifecycle_its_subject_and_a_failed_schedule(ann, db, listings):
    listings.define(active=quota(1, "user_id"))
    listings.add(1), listings.add(2), listings.apply(1, "publish", actor="cy", reason="looks good")
    schedule = db.call("schedule_transition", "listing", "1", "close", "2999-01-01Z")
    db.run("update weir_private.schedules set status = 'failed', last_error = 'it broke'")
    says(
        ann.reads("lifecycle", lifecycle="listing"),
        "draft 1",
        "active 1",
        "1 of 1 full",
        "it broke",
    )
    says(ann.reads("subject", lifecycle="listing", subject=1), "draft → active cy looks good")
    press = ann.ask("retry-schedule", lifecycle="listing", subject=1, schedule_id=schedule)
    says(press().words, "Asked the sweep", "has given up on no")
    assert ann.get("subject", lifecycle="listing", subject=9).status_code == 400


def test_no_two_arrows_of_a_diagram_meet_a_state_at_one_place():
    states = list("abcdef")
    edges = [{"from_state": a, "to_state": b, "transition": a + b} for a in states for b in states]
    drawn = diagram("c", states, edges)
    ends = [(a.side, y) for a in drawn.arrows if a.side for y in a.heights]
    assert (drawn.boxes[0].state, len(drawn.arrows), len(set(ends))) == ("c", 36, len(ends))


def test_the_charts_are_the_same_before_and_after_the_sweep(ann, db, weir, weir_clock):
    weir_clock.set(datetime(2030, 3, 10, 12, tzinfo=UTC))
    (credits := weir.credits("u")).add(100)
    for spent in (5, 7):
        credits.refund(credits.deduct(spent + 1).entry_id, 1)
        enqueue(db, "mail", [{}] * spent), finish(db, claim(db, spent), "completed")
        weir_clock.advance("13 hours")
    totals = "select measure, name, total from weir.recent_activity() order by 1, period"
    before = db.rows(totals)
    assert [total for *_, total in before] == [5, 7, 5, 7]
    weir.configure(keep_finished_jobs="2 days")
    for _ in range(15 * 24):
        weir.sweep_step()
    db.run("delete from weir_private.jobs")
    assert db.rows(totals) == before
    says(ann.reads(""), "Mar 11 7 Mar 10 5", "01:00 UTC 7 0 0 0")


def test_a_customer_has_all_its_limits_however_many(db, weir, monkeypatch):
    monkeypatch.setattr(limits, "_MOST_KEYS", 2)
    rates = {"calls": {"max_hits": 9, "per": "1 hour", "each": "key:"}}
    weir.define_plan({"name": "p", "rates": rates}), weir.subscribe("u", "p")
    weir.credits("u").add(5)
    for number in range(5):
        db.call("admit", {"credits": {"owner": "u", "spender": [f"key:{number}"]}})
    assert len(limits.of_plan(Reader(weir), "u")) == 5
