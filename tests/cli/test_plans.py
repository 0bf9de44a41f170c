import csv
import io
import json
from datetime import UTC, datetime, timedelta

import pytest

from pgweir import Change
from pgweir.cli.statements import PAGE

KEY = "--spender", "team:1", "--spender", "key:9"


def test_an_allowance_of_money(cli, weir):
    weir.configure_money("default", "USD", 2)
    usd = "--currency", "USD"
    assert "12.50" in cli("allowance", "set", "u", "12.5", "--every", "1 day", *usd).stdout
    assert "balance 12.25" in cli("credits", "deduct", "u", "0.25", *usd).stdout
    shown = json.loads(cli("allowance", "show", "u", "--json", *usd).stdout)
    assert (shown["every"], shown["used"], shown["remaining"]) == ("1 day", "0.25", "12.25")
    assert [cli("allowance", "cancel", "u").returncode for _ in range(2)] == [0, 1]


def test_a_tiny_amount_is_written_out(cli, weir):
    weir.configure_money("default", "USD", 8)
    added = cli("credits", "add", "u", "0.0000005", "--currency", "USD")
    assert "+0.00000050, balance 0.00000050" in added.stdout


def test_a_budget(cli, weir):
    weir.credits("u").add(100)
    assert '["team:1", "key:9"]' in cli("budget", "set", "u", 30, *KEY).stdout
    assert "budget exceeded" in cli("credits", "deduct", "u", 31, *KEY).stderr
    assert [b["max"] for b in json.loads(cli("budget", "show", "u", "--json").stdout)] == [30]
    assert [cli("budget", "remove", "u", *KEY).returncode for _ in range(2)] == [0, 1]


def test_bad_input_is_an_error_without_a_traceback(cli, weir):
    for arguments in [
        ("allowance", "set", "u", "1.5"),
        ("budget", "set", "u", "1.2.3"),
        ("credits", "usage", "u", "--time-zone", "Mars/Olympus"),
        ("credits", "export", "u", "--currency", "USD", "--bucket", ""),
    ]:
        failed = cli(*arguments)
        assert failed.returncode and not failed.stdout
        assert failed.stderr.splitlines()[-1].startswith("Error: ")


@pytest.mark.quick
def test_usage_has_a_bar_for_each_day(cli, weir, weir_clock):
    now = datetime.now(UTC)
    days = [weir_clock.set(now - timedelta(days=3))]
    weir.credits("u").add(100)
    weir.credits("u").deduct(40)
    days.append(weir_clock.set(now - timedelta(days=1)))
    weir.credits("u").deduct(10)
    rows = [row.split() for row in cli("credits", "usage", "u").stdout.splitlines()[2:]]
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


def test_a_currency_is_checked_even_with_nothing_to_list(cli, weir):
    for command in [("credits", "export"), ("credits", "statement"), ("budget", "show")]:
        failed = cli(*command, "u", "--currency", "EUR")
        assert failed.returncode and "has no currency" in failed.stderr


def test_decimals_ask_for_a_currency(cli, weir):
    for command in [("allowance", "set"), ("credits", "add")]:
        assert "needs --currency" in cli(*command, "u", "1.5").stderr
