"""Who gets in, what a press can do, and that users' text stays text."""

import csv
from decimal import Decimal

import pytest

from pgweir import Weir
from pgweir.console import site
from pgweir.contrib.console import Operator
from tests.jobs.support import claim, enqueue, finish, statuses
from tests.support import race

MARKUP = '"><i>=1+1'


def test_it_refuses_everyone_until_it_is_told_otherwise(visitor, weir):
    async def by_header(request):
        return Operator("cy") if request.headers.get("x-user") else None

    for page in ["", *site.PAGES, *site.ACTIONS, site.STATEMENT]:
        assert visitor(None).get(page).status_code == 403
        assert visitor(by_header).get(page).status_code == 403
    assert visitor(by_header).send("GET", "", headers={"x-user": "cy"}).status_code == 200
    with pytest.raises(TypeError, match="an Operator or None"):
        visitor(lambda request: True).get("")


def test_who_may_only_see_is_offered_and_allowed_no_action(visitor, ann, weir):
    weir.credits("u").add(5), weir.credits("u").deduct(1), weir.enqueue("mail")
    viewer = visitor(lambda request: Operator("cy"))
    for page in ("", "jobs", "customer?owner=u"):
        assert ("…" in viewer.reads(page), "…" in ann.reads(page)) == (False, True)
    press = ann.ask("cancel-job", job_id=1)
    ann.app = viewer.app
    assert (press().status_code, weir.get_job(1).status) == (403, "pending")


def test_a_press_from_another_site_does_nothing(ann, weir):
    press = ann.ask("add-credit", owner="u", amount=5)
    for forged in (
        {"pgweir_csrf": ""},
        {"pgweir_csrf": "é"},
        {"headers": {"sec-fetch-site": "same-site"}},
    ):
        assert press(reason="x", **forged).status_code == 403
    assert press(reason="x" * 70_000).status_code == 413
    ann.cookies.clear()
    assert press(reason="x", pgweir_csrf="").status_code == 403
    assert weir.credits("u").balance() == 0


def test_a_missing_level_is_named_and_never_looks_like_no_data(visitor, ann, db, login):
    db.call("enqueue_job", "mail", '{"to": "secret"}')
    press = ann.ask("cancel-job", job_id=1)
    with Weir(login("monitor").info.dsn) as monitor, Weir(login("read").info.dsn) as reader:
        refused = visitor(lambda request: Operator("cy"), monitor).get("jobs")
        assert (refused.status_code, "need the read level" in refused.words) == (403, True)
        ann.app = visitor(lambda request: Operator("ann", True), reader).app
        for page in site.PAGES.keys() - {"customer", "plan", "job", "lifecycle", "subject"}:
            assert "…" not in ann.reads(page)
        assert "hidden from this database role" in ann.reads("jobs")
        assert "need the manage level" in ann.reads("job", job_id=1)
        assert "can search only its own" in ann.reads("jobs", arg="to=secret")
        assert "It would be refused" in ann.reads("customer", owner="u", amount=1)
        assert (press().status_code, statuses(db)) == (403, {"pending": 1})


def test_credit_is_added_once_with_its_reason_and_actor(ann, bob, weir, db, caplog):
    weir.configure_money("cash", "USD", 2)
    mine, theirs = (who.ask("add-credit", owner="u", bucket="cash", amount=5) for who in (ann, bob))
    assert "Add 5.00 USD" in mine.question
    assert "Give a reason" in mine(reason=" ").words
    assert "You changed the amount" in mine(reason="outage", amount="50").words
    assert "Added 5.00 USD to bucket cash of u" in mine(reason="outage").words
    for again in (mine, theirs):
        assert "Nothing was done. Ann has acted" in again(reason="outage").words
    back = ann.send("GET", str(mine.address).partition("/ops/")[2])
    assert ("it is closed" in back.words, "<form" in back.text) == (True, False)
    (line,) = weir.money("u", "USD", "cash").statement()
    assert (line.amount, line.description, line.metadata) == (5, "outage", {"actor": "ann"})
    assert db.rows("select topic, target, actor from weir.operator_actions") == [
        ("owner", "u", "ann")
    ]
    assert [r.message[:19] for r in caplog.records if r.name == "pgweir.console"] == [
        "ann: Added 5.00 USD"
    ]
    for bad in ("1,500", "-1", "1e3", "0.001", "NaN", "٣"):
        assert ann.get("add-credit", owner="u", bucket="cash", amount=bad).status_code == 400


def test_presses_at_one_moment_add_once(ann, weir, weir_dsn):
    press = ann.ask("add-credit", owner="u", amount=5)
    race(weir_dsn, 8, lambda *_: press(reason="x"))
    assert weir.credits("u").balance() == 5


def test_a_refund_is_of_what_was_asked_and_what_is_left(ann, weir):
    weir.configure_money("default", "USD", 2)
    (wallet := weir.money("u", "USD")).add(Decimal(10))
    entry = {"owner": "u", "entry_id": wallet.deduct(Decimal(4)).entry_id}
    assert "Its balance is 7.50 USD" in ann.ask("refund", amount="1.5", **entry)(reason="x").words
    assert "Refund 2.50 USD" in (rest := ann.ask("refund", **entry)).question
    wallet.refund(entry["entry_id"], Decimal(1))
    assert "has 1.50 USD left to refund" in rest(reason="x").words
    assert wallet.balance() == Decimal("8.50")


def test_an_old_page_neither_revives_nor_reruns_a_job(ann, db, weir, weir_clock):
    enqueue(db, "mail", [{}] * 3)
    finish(db, claim(db, 2), "buried")
    revive, rerun = (ann.ask("retry-job", job_id=job_id) for job_id in (1, 2))
    weir_clock.advance("1 second")
    weir.cancel_job(1), weir.retry_job(2), finish(db, claim(db), "buried")
    for press in (revive, rerun):
        assert "Nothing was done" in press().words
    late = ann.ask("retry-job", job_id=2)
    weir_clock.advance("16 minutes")
    assert "open for a long time" in late().words
    assert statuses(db) == {"cancelled": 1, "buried": 2}


def test_a_filter_spares_jobs_that_came_after_the_question(ann, db, weir_clock):
    enqueue(db, "mail", [{"to": "ann"}, {"to": "ann"}, {"to": "bob"}], run_at="2999-01-01Z")
    assert "due at 2999-01-01 00:00:00 UTC" in ann.ask("retry-job", job_id=1).question
    press = ann.ask("cancel-jobs", status="pending", job="mail", arg="to=ann")
    assert "Cancel 2 pending jobs" in press.question
    weir_clock.advance("1 second")
    enqueue(db, "mail", [{"to": "ann"}])
    assert "Cancelled 2 pending jobs with job mail and arg to=ann" in press().words
    assert statuses(db) == {"cancelled": 2, "pending": 2}


def test_a_running_job_is_only_asked_to_stop(ann, db):
    enqueue(db, "mail", [{}]), claim(db)
    after = ann.ask("cancel-job", job_id=1)().words
    assert ("Asked for job 1 (mail) to be stopped" in after, "being stopped" in after) == (
        True,
        True,
    )


def test_a_second_reset_forgets_no_new_hits(ann, weir):
    (rate := weir.rate_limit("k", 2, "1 hour")).spend(2)
    assert "Reset the rate k" in (press := ann.ask("reset-limit", kind="rate", key="k"))().words
    rate.spend(2)
    assert (press().status_code, rate.check().ok) == (409, False)


def test_resetting_a_lease_warns_and_takes_it_once(ann, db):
    db.call("acquire_lease", "k", "1 hour")
    assert "is alive works on" in ann.reads("reset-limit", kind="lease", key="k")
    assert "Reset the lease k" in (press := ann.ask("reset-limit", kind="lease", key="k"))().words
    assert db.call("try_acquire_lease", "k", "1 hour").ok
    assert (press().status_code, db.call("try_acquire_lease", "k", "1 hour").ok) == (409, False)


def test_users_text_stays_text(ann, db, weir):
    (
        weir.define_plan({"name": "p", "budgets": [{"max": 9, "each": MARKUP}]}),
        weir.subscribe(MARKUP, "p"),
    )
    (credits := weir.credits(MARKUP, MARKUP)).add(9, MARKUP, metadata={MARKUP: MARKUP})
    credits.deduct(1, "=1+1", spender=[MARKUP]), credits.hold(1, description=MARKUP)
    weir.rate_limit(MARKUP, 1, "1 hour").spend(), weir.pause_queue(f"{MARKUP}2")
    weir.set_periodic_job(MARKUP, MARKUP, "@daily", {MARKUP: MARKUP})
    enqueue(db, MARKUP, [{MARKUP: MARKUP}], queue=MARKUP)
    finish(db, claim(db), "buried", error=MARKUP)
    typed = dict.fromkeys(["owner", "bucket", "q", "key", "name", "spender", "job"], MARKUP)
    for page in (
        "",
        "customers",
        "customer",
        "plans",
        "jobs",
        "job",
        "queues",
        "schedules",
        "limits",
    ):
        shown = ann.get(page, job_id=1, amount=1, **typed)
        assert (MARKUP in shown.words, "<i>" in shown.text) == (True, False), page
    done = ann.ask("add-credit", amount=1, **typed)(reason=MARKUP)
    assert (f"of {MARKUP}." in done.words, "<i>" in done.text) == (True, False)
    _, added, spent, _ = csv.reader(ann.get("statement.csv", **typed).text.splitlines())
    assert (added[6], spent[6], spent[3]) == (f"'{MARKUP}", "'=1+1", "-1")


@pytest.mark.parametrize(
    "value", ["\0", "x" * 2000, "-1", "9" * 30, "²", "{", "a=\\u0000", 'a="\\u0000"']
)
def test_a_bad_address_is_explained(ann, value):
    names = "owner bucket q key name job queue arg status group_id job_id after month amount plan"
    names += " lifecycle subject entry_id kind spender"
    for page in [*site.PAGES, *site.ACTIONS, site.STATEMENT]:
        assert ann.get(page, **dict.fromkeys(names.split(), value)).status_code in (200, 400), page
    for name in ("arg", "group_id", "after"):
        assert ann.get("jobs", **{name: value}).status_code in (200, 400), name
