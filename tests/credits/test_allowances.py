import pytest

from tests.support import MICROSECOND, collide, every_isolation, race, raises

pytestmark = pytest.mark.usefixtures("on")


def balance(db, **options):
    return db.call("credit_balance", "u", **options)


def use(db, amount, **options):
    return db.call("deduct_credits", "u", amount, **options)


def allowance(db):
    return db.row("select * from weir.credit_allowances")


def entries(db):
    return db.rows("select kind, amount from weir.credit_entries order by entry_id")


def test_the_allowance_goes_before_paid_credit(db, on):
    db.call("set_allowance", "u", 100, "1 day")
    db.call("add_credits", "u", 100)
    assert use(db, 120).balance == 80
    midnight = on("01-02")
    assert (balance(db, as_of=midnight - MICROSECOND), balance(db)) == (80, 180)
    use(db, 30)
    assert (allowance(db).used, allowance(db).remaining) == (30, 70)
    assert balance(db, as_of=midnight - MICROSECOND) == 80


@pytest.mark.parametrize("writes_between", [False, True])
def test_rollover_includes_earlier_rollover_up_to_its_cap(db, on, writes_between):
    db.call("set_allowance", "u", 400, rollover_max=500)
    use(db, 250)
    february = on("02-01")
    assert balance(db) == 550
    if writes_between:
        db.call("add_credits", "u", 1, bucket="other")
    on("03-01")
    assert [balance(db), use(db, 150).balance, use(db, 400).balance] == [900, 750, 350]
    assert balance(db, as_of=february) == 550


@pytest.mark.parametrize(
    ("on_change", "at_once", "next_period"),
    [("keep_usage", 160, "02-01"), ("next_period", 10, "02-01"), ("reset", 200, "02-10")],
)
def test_a_change_of_plan(db, on, on_change, at_once, next_period):
    db.call("set_allowance", "u", 50)
    use(db, 40)
    on("01-10")
    db.call("set_allowance", "u", 200, on_change=on_change)
    assert balance(db) == at_once
    use(db, 1)
    db.call("set_allowance", "u", 200, on_change=on_change)
    assert balance(db, as_of=on(next_period) - MICROSECOND) == at_once - 1
    assert balance(db) == 200


def test_a_smaller_plan_takes_neither_held_nor_paid_credit(db):
    db.call("set_allowance", "u", 100)
    db.call("add_credits", "u", 7)
    hold = db.call("hold_credits", "u", 90).hold_id
    db.call("set_allowance", "u", 10)
    assert (balance(db), db.call("credit_available", "u")) == (97, 7)
    assert db.call("capture_hold", "u", hold).balance == 7


def test_changing_back_and_forth_or_cancelling_mints_nothing(db):
    db.call("set_allowance", "u", 100)
    use(db, 80)
    for amount, left in [(10, 0), (100, 20), (0, 0), (500, 420), (100, 20)]:
        db.call("set_allowance", "u", amount)
        assert balance(db) == left
        db.call("cancel_allowance", "u")
        db.call("set_allowance", "u", amount)
        assert balance(db) == left


def test_a_day_on_a_daily_plan_does_not_wipe_out_the_months_usage(db, on):
    db.call("set_allowance", "u", 1000)
    use(db, 900)
    db.call("set_allowance", "u", 30, "1 day")
    on("01-02")
    use(db, 10)
    for amount, every, left in [(1000, "1 month", 90), (30, "1 day", 20), (1000, "1 month", 90)]:
        db.call("set_allowance", "u", amount, every)
        assert (balance(db), allowance(db).used) == (left, amount - left)


@pytest.mark.parametrize(("freed_by", "left"), [("capture", 5), ("lapse", 10), ("refund", 10)])
def test_credit_that_is_freed_after_a_downgrade_follows_the_new_plan(db, on, freed_by, left):
    db.call("set_allowance", "u", 1000)
    entry = use(db, 900).entry_id if freed_by == "refund" else None
    hold = None if entry else db.call("hold_credits", "u", 900, "1 hour").hold_id
    db.call("set_allowance", "u", 10)
    if freed_by == "capture":
        assert db.call("capture_hold", "u", hold, 5).balance == left
    elif freed_by == "refund":
        assert db.call("refund_credits", "u", entry).balance == left
    on("01-02")
    assert (balance(db), allowance(db).remaining) == (left, left)
    assert not db.call("try_deduct_credits", "u", left + 1).ok


def test_a_left_out_anchor_or_zone_keeps_the_cycle(db, on):
    db.call("set_allowance", "u", 5, anchor="2020-10-15 00:00+02", time_zone="Europe/Berlin")
    db.call("set_allowance", "u", 9)
    assert allowance(db).period_end == on("01-14 23:00")


def test_a_cancelled_allowance_lasts_out_its_period(db, on):
    db.call("set_allowance", "u", 100, rollover_max=100)
    assert [db.call("cancel_allowance", "u") for _ in range(2)] == [True, False]
    assert (balance(db, as_of=on("02-01") - MICROSECOND), balance(db)) == (100, 0)
    on("02-10")
    db.call("set_allowance", "u", 30)
    assert (balance(db), allowance(db).period_end) == (30, on("03-10"))


@pytest.mark.parametrize(("captured", "rollover"), [(70, 30), (10, 50), (0, 50), (None, 50)])
def test_what_a_hold_across_the_boundary_leaves_rolls_over(db, on, captured, rollover):
    db.call("set_allowance", "u", 100, "1 day", rollover_max=50)
    hold = db.call("hold_credits", "u", 80, "30 hours").hold_id
    while_held = on("01-02 01:00")
    on("01-02 02:00")
    if captured is not None:
        db.call("capture_hold", "u", hold, captured)
    on("01-02 06:00")
    assert (balance(db), allowance(db).rollover) == (100 + rollover, rollover)
    assert balance(db, as_of=while_held) == 200


def test_a_refund_into_an_ended_period_expires(db, on):
    db.call("set_allowance", "u", 100, rollover_max=100)
    entry = use(db, 60).entry_id
    on("02-01")
    assert db.call("refund_credits", "u", entry).balance == 140


def test_refunds_around_a_change_of_plan_repay_each_grant_once(db):
    db.call("set_allowance", "u", 5)
    db.call("add_credits", "u", 5, expires_at="2021-01-15Z")
    entry = use(db, 10).entry_id
    db.call("refund_credits", "u", entry, 5)
    db.call("set_allowance", "u", 5, "1 day")  # now the sooner to expire
    db.call("refund_credits", "u", entry, 5)
    assert db.column("select remaining from weir.credit_grants") == [5, 5]


@pytest.mark.parametrize("writes_between", [False, True])
def test_what_a_period_leaves_repays_debt(db, on, writes_between):
    db.call("set_allowance", "u", 100)
    use(db, 330, allow_overdraft=True)
    for month, left in [("02", -130), ("04", 70), ("05", 100)]:
        on(f"{month}-01")
        if writes_between:
            db.call("add_credits", "u", 1, bucket="other")
        assert (balance(db), allowance(db).used) == (left, 0)


def test_the_next_renewal_is_the_time_to_retry_if_it_is_enough(db, on):
    db.call("set_allowance", "u", 100)
    use(db, 100)
    enough, too_much = (db.call("try_deduct_credits", "u", n).retry_at for n in (100, 101))
    assert (enough, too_much) == (on("02-01"), None)


def test_idle_periods_add_no_entries_and_leave_the_sweep_nothing(db, weir_clock):
    db.call("set_allowance", "u", 100, "1 day")
    weir_clock.set(weir_clock.now().replace(year=2024))
    assert not db.value("select weir_private.sweep_credits(weir_private.now())")
    use(db, 1)
    assert entries(db) == [("allowance", 100), ("deduct", -1)]
    assert db.rows("select remaining, expires_at from weir.credit_grants") == [
        (99, weir_clock.now().replace(day=2))
    ]


@pytest.mark.parametrize(
    "bad", [{"amount": -1}, {"amount": None}, {"rollover_max": -1}, {"on_change": "prorate"}]
)
def test_bad_terms_leave_the_allowance_alone(db, bad):
    db.call("set_allowance", "u", 100)
    before = allowance(db)
    with raises("22023"):
        db.call("set_allowance", "u", **{"amount": 5} | bad)
    assert allowance(db) == before


@every_isolation
def test_callers_at_a_boundary_renew_once(db, weir_dsn, on, isolation):
    def take_sixty(racer, _=None):
        return racer.call("try_deduct_credits", "u", 60).ok

    db.call("set_allowance", "u", 100)
    use(db, 100)
    on("02-01")
    assert collide(weir_dsn, take_sixty, take_sixty, isolation) == (True, False)
    on("03-01")
    assert sum(race(weir_dsn, 10, take_sixty, isolation)) == 1
    assert entries(db).count(("allowance", 100)) == 3


@every_isolation
def test_two_sign_ups_give_one_allowance(db, weir_dsn, isolation):
    def sign_up(racer):
        racer.call("set_allowance", "u", 100)

    collide(weir_dsn, sign_up, sign_up, isolation)
    assert entries(db) == [("allowance", 100)]


@pytest.mark.parametrize("spent_between", [0, 300])
def test_up_and_down_again_wipes_no_debt(db, spent_between):
    db.call("set_allowance", "u", 5)
    use(db, 405, allow_overdraft=True)
    db.call("set_allowance", "u", 1000)
    assert balance(db) == 595
    if spent_between:
        use(db, spent_between)
    db.call("set_allowance", "u", 5)
    assert (balance(db), allowance(db).used) == (-400, 5 + spent_between)


@pytest.mark.parametrize("by", ["payment", "refund"])
def test_paying_or_waiving_a_debt_makes_no_lasting_credit(db, on, by):
    db.call("set_allowance", "u", 100)
    use(db, 100)
    entry = use(db, 80, allow_overdraft=True).entry_id
    on("02-01")
    db.call("add_credits", "u", 80) if by == "payment" else db.call("refund_credits", "u", entry)
    on("03-01")
    assert balance(db) == 100


def test_resets_that_come_twice_and_late_give_one_allowance_each(db, on):
    first, second = on("01-02"), on("01-03")
    for amount, anchor in [(100, first), (200, second)] * 2:
        db.call("set_allowance", "u", amount, anchor=anchor, on_change="reset")
        use(db, 10)
    assert (balance(db), allowance(db).amount) == (170, 200)
    db.call("cancel_allowance", "u")
    on("03-01")
    db.call("set_allowance", "u", 200, anchor=second, on_change="reset")
    assert balance(db) == 0


def test_a_repeated_key_does_not_put_old_terms_back(db):
    for amount, key in [(100, "a"), (200, "b"), (100, "a")]:
        db.call("set_allowance", "u", amount, idempotency_key=key)
    assert balance(db) == 200
    with raises("WR101"):
        db.call("set_allowance", "u", 300, idempotency_key="a")


def test_a_release_after_lower_terms_and_a_cancel_leaves_the_lower_amount(db):
    db.call("set_allowance", "u", 1000)
    hold = db.call("hold_credits", "u", 1000).hold_id
    db.call("set_allowance", "u", 10), db.call("cancel_allowance", "u")
    assert db.call("release_hold", "u", hold).balance == 10


def test_a_partial_refund_after_a_reset_goes_to_what_was_spent_last(db, on):
    db.call("set_allowance", "u", 100)
    db.call("add_credits", "u", 50, expires_at="2021-01-02Z")
    entry = use(db, 100).entry_id
    on("01-01 01:00")
    db.call("set_allowance", "u", 200, on_change="reset")
    assert db.call("refund_credits", "u", entry, 50).balance == 200


def test_a_refund_into_an_ended_period_erases_no_usage_under_a_new_calendar(db, on):
    on("01-31 12:00")
    db.call("set_allowance", "u", 100, "1 day", anchor="2021-01-01Z")
    january = use(db, 100).entry_id
    on("02-01 12:00")
    use(db, 100), db.call("refund_credits", "u", january)
    on("02-02")
    db.call("set_allowance", "u", 1000, "1 month")
    assert (allowance(db).used, balance(db)) == (100, 900)


def test_a_refund_from_before_a_shorter_period_adds_nothing_to_it(db, on):
    db.call("set_allowance", "u", 1000)
    entry = use(db, 900).entry_id
    on("01-20")
    db.call("set_allowance", "u", 30, "1 day")
    assert (balance(db), db.call("refund_credits", "u", entry).balance) == (30, 30)


def test_terms_that_are_left_out_stay_and_a_new_rollover_max_waits(db, on):
    db.call("set_allowance", "u", 100, "1 day", rollover_max=40)
    db.call("set_allowance", "u", 100)
    db.call("set_allowance", "u", 10, rollover_max=0, on_change="next_period")
    assert allowance(db).rollover_max == 40
    assert [balance(db, as_of=on(day)) for day in ("01-02", "01-03")] == [50, 10]


@pytest.mark.one_server("it counts this server's buffers")
def test_a_dormant_owners_first_write_is_linear_and_removes_lapsed_reservations(db, weir_clock):
    def buffers(hours):
        db.call("set_allowance", str(hours), 10, "1 hour", rollover_max=10**6)
        db.call("hold_credits", str(hours), 1)
        weir_clock.advance(f"{hours} hours")
        query = f"explain (analyze, buffers, format json) select weir.deduct_credits('{hours}', 1)"
        return db.value(query)[0]["Plan"]["Shared Hit Blocks"]

    assert buffers(1000) < 10 * 1.5 * buffers(100)
    assert db.rows("select from weir_private.credit_pins") == []


def test_a_hold_across_the_boundary_rolls_nothing_of_the_higher_terms_over(db, on):
    db.call("set_allowance", "u", 100, "1 day", rollover_max=100)
    hold = db.call("hold_credits", "u", 100, "2 days").hold_id
    db.call("set_allowance", "u", 10)
    on("01-02")
    assert db.call("release_hold", "u", hold).balance == 10


def test_there_and_back_does_not_refill_reserved_credit_that_was_spent(db):
    db.call("set_allowance", "u", 10, overage_max=5)
    db.call("hold_credits", "u", 10), use(db, 5)
    db.call("set_allowance", "u", 20), db.call("set_allowance", "u", 10)
    assert balance(db) == 5


def test_a_longer_period_counts_the_debt_that_shorter_ones_repaid(db, on):
    db.call("set_allowance", "u", 10, "1 day"), db.call("record_usage", "u", 20)
    on("01-03")
    db.call("set_allowance", "u", 100, "1 month")
    assert balance(db) == 80
