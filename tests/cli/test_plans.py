import csv
import io
import json
from datetime import UTC, datetime, timedelta

import pytest

from pgweir import Change
from pgweir.spreadsheets import PAGE

KEY = "--spender", "team:1", "--spender", "key:9"


def test_an_allowance_of_money(run, weir):
    weir.configure_money("default", "USD", 2)
    usd = "--currency", "USD"
    assert "12.50" in run("allowance", "set", "u", "12.5", "--every", "1 day", *usd).stdout
    assert "balance 12.25" in run("credits", "deduct", "u", "0.25", *usd).stdout
    shown = json.loads(run("allowance", "show", "u", "--json", *usd).stdout)
    assert (shown["every"], shown["used"], shown["remaining"]) == ("1 day", "0.25", "12.25")
    assert [run("allowance", "cancel", "u").returncode for _ in range(2)] == [0, 1]


def test_a_tiny_amount_is_written_out(run, weir):
    weir.configure_money("default", "USD", 8)
    added = run("credits", "add", "u", "0.0000005", "--currency", "USD")
    assert "+0.00000050 USD, balance 0.00000050 USD" in added.stdout


def test_a_budget(run, weir):
    weir.credits("u").add(100)
    assert '["team:1", "key:9"]' in run("budget", "set", "u", 30, *KEY).stdout
    assert "budget exceeded" in run("credits", "deduct", "u", 31, *KEY).stderr
    assert [b["max"] for b in json.loads(run("budget", "show", "u", "--json").stdout)] == [30]
    assert [run("budget", "remove", "u", *KEY).returncode for _ in range(2)] == [0, 1]


def test_bad_input_is_an_error_without_a_traceback(run, weir):
    for arguments in [
        ("allowance", "set", "u", "1.5"),
        ("budget", "set", "u", "1.2.3"),
        ("credits", "usage", "u", "--time-zone", "Mars/Olympus"),
        ("credits", "export", "u", "--currency", "USD", "--bucket", ""),
    ]:
        failed = run(*arguments)
        assert failed.returncode and not failed.stdout
        assert failed.stderr.splitlines()[-1].startswith("Error: ")


@pytest.mark.quick
def test_usage_has_a_bar_for_each_day(run, weir, weir_clock):
    now = datetime.now(UTC)
    days = [weir_clock.set(now - timedelta(days=3))]
    weir.credits("u").add(100)
    weir.credits("u").deduct(40)
    days.append(weir_clock.set(now - timedelta(days=1)))
    weir.credits("u").deduct(10)
    rows = [row.split() for row in run("credits", "usage", "u").stdout.splitlines()[2:]]
    assert len(rows) == 14
    assert [row for row in rows if row[1] != "0"] == [
        [str(days[0].date()), "40", "█" * 36],
        [str(days[1].date()), "10", "█" * 9],
    ]


def test_an_export_spans_pages_and_keeps_text_as_text(cli, weir):
    risky = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "\uff1d1", "007", "'x"]
    plain = ['say "hé",\n=1', "{x}"]
    weir.modify_credits_batch([Change("u", 1)] * PAGE)
    weir.modify_credits_batch(
        [Change("u", -1, text, metadata=-1, spender=["=a"]) for text in risky + plain]
    )
    rows = list(csv.DictReader(io.StringIO(cli("credits", "export", "u").stdout)))
    assert [row["description"] for row in rows] == [""] * PAGE + [f"'{t}" for t in risky] + plain
    assert [rows[-1][name] for name in ("amount", "balance", "spender", "metadata")] == [
        "-1",
        str(PAGE - len(risky + plain)),
        '["=a"]',
        "'-1",
    ]


def test_a_currency_is_checked_even_with_nothing_to_list(run, weir):
    for command in [("credits", "export"), ("credits", "statement"), ("budget", "show")]:
        failed = run(*command, "u", "--currency", "EUR")
        assert failed.returncode and "has no currency" in failed.stderr


def test_decimals_ask_for_a_currency(run, weir):
    for command in [("allowance", "set"), ("credits", "add")]:
        assert "needs --currency" in run(*command, "u", "1.5").stderr


def test_what_is_left_out_of_an_allowance_stays(run, weir):
    terms = "--every", "1 day", "--rollover-max", 5, "--overage-max", 50
    run("allowance", "set", "u", 10, *terms, "--idempotency-key", "k")
    run("allowance", "set", "u", 20)
    run("allowance", "set", "u", 10, *terms, "--idempotency-key", "k")
    weir.credits("u").deduct(27)
    kept = weir.credits("u").allowance()
    assert (kept.amount, kept.every, kept.rollover_max, kept.overage_max) == (20, "1 day", 5, 50)
    header, _, row = run("allowance", "show", "u").stdout.splitlines()
    assert (header.split()[-3:-1], row.split()[-3:-1]) == (["overage", "overage_max"], ["7", "50"])


def test_clearing_a_budget(run, weir):
    assert run("budget", "clear", "u").returncode == 1
    credits = weir.credits("u")
    credits.add(100), credits.set_budget([], 30), credits.deduct(30)
    assert run("budget", "clear", "u").returncode == 0
    assert credits.budgets()[0].used == 0


def test_usage_by_several_keys_with_sums(run, weir):
    weir.credits("u").add(100)
    for _ in range(2):
        weir.credits("u").deduct(4, spender=["k"], metadata={"[/m]": "big\x1b", "n": 6, "x": 1e-7})
    keys = "--by", "spender", "--by", "[/m]", "--sum", "n", "--sum", "x"
    lines = run("credits", "usage", "u", "--days", 2, *keys).stdout.splitlines()
    assert lines[0].split() == ["day", "spender", "[/m]", "n", "x", "spent"]
    assert lines[-1].split()[1:6] == ['["k"]', "big\\x1b", "12", "0.0000002", "8"]
