"""Money is never mistaken for minor units, on the way in or out."""

import json
import re
from decimal import Decimal

import click
import pytest

from pgweir.cli import main
from pgweir.cli.amounts import amount

USD = "u", "--bucket", "usd"
TINY = Decimal("0.000000300")


@pytest.fixture
def wallet(weir):
    weir.configure_money("usd", "USD", 9)
    return weir.money("u", "USD", "usd")


def commands_with_amounts():
    for name in "allowance", "budget", "credits", "plan":
        for command in main.get_command(click.Context(main), name).commands.values():
            if any(getattr(each.type, "func", None) is amount for each in command.params):
                yield name, command.name


def test_every_command_that_takes_an_amount_must_be_told_its_unit(run, wallet):
    entries = {"revoke": [wallet.add(2).entry_id], "refund": [wallet.deduct(1).entry_id]}
    commands = list(commands_with_amounts())
    assert len(commands) == 8
    for command in sorted(commands, key=lambda command: command[1] == "set"):
        given = *command, *USD, *entries.get(command[1], [])
        before = wallet.statement(), wallet.allowance(), wallet.budgets()
        for bad in [5], ["5.0"]:
            refused = run(*given, *bad)
            assert refused.returncode == 2
            assert "--currency USD" in refused.stderr and "--minor-units" in refused.stderr
        assert run(*given, "5.0", "--minor-units").returncode == 2
        assert run(*given, 5, "--minor-units", "--currency", "USD").returncode == 2
        assert before == (wallet.statement(), wallet.allowance(), wallet.budgets())
        assert "0.000000300" in run(*given, 300, "--minor-units").stdout, command


def test_each_unit_means_what_it_says(run, wallet):
    assert "+5.000000000 USD" in run("credits", "add", *USD, 5, "--currency", "USD").stdout
    assert "+0.000000005 USD" in run("credits", "add", *USD, 5, "--minor-units").stdout
    assert "+5, balance 5\n" in run("credits", "add", "u", 5, "--minor-units").stdout
    run("allowance", "set", *USD, 1, "--overage-max", 300, "--rollover-max", 300, "--minor-units")
    assert wallet.allowance().overage_max == wallet.allowance().rollover_max == TINY


def test_an_entry_of_money_is_not_revoked_through_another_bucket(run, wallet):
    refused = run("credits", "revoke", "u", wallet.add(5).entry_id, 3)
    assert 'is in bucket "usd"' in refused.stderr and wallet.balance() == 5


def test_a_bare_number_in_lost_usage_must_be_told_its_unit(run, wallet):
    line = json.dumps({"owner": "u", "bucket": "usd", "used": 300, "idempotency_key": "k"})
    refused = run("credits", "record-lost-usage", input=line)
    assert refused.returncode == 1 and "--minor-units" in refused.stderr
    booked = run("credits", "record-lost-usage", "--minor-units", input=line)
    assert "unpaid 0.000000300 USD" in booked.stdout and wallet.unpaid_usage()[0].amount == TINY


def test_money_is_printed_in_plain_decimals(run, weir, wallet, db):
    wallet.set_allowance(TINY), wallet.set_budget([], TINY)
    weir.settle_admission(weir.try_admit(wallet, TINY).ticket, 2 * TINY)
    wallet.add(TINY)
    weir.credits("u", "plain").add(1)
    weir.define_plan({"name": "p", "allowances": {"usd": {"amount": 3e-7, "currency": "USD"}}})
    db.run("update weir_private.credit_budgets set used = 600")  # for verify to find
    report = "credits", "report", "--since", "2020-01-01", "--bucket", "usd"
    of_bucket = "statement", "usage", "tickets", "unpaid", "collect"
    listings = [
        *[("credits", name, *USD) for name in of_bucket],
        *[("credits", name, "u") for name in ("balance", "summary", "verify")],
        *[(name, "show", *USD) for name in ("allowance", "budget")],
        ("plan", "show", "p"),
        report,
    ]
    others = ("credits", "export", *USD), (*report, "--csv"), ("plan", "list", "--json")
    for command in [*listings, *[(*listing, "--json") for listing in listings], *others]:
        printed = run(*command).stdout
        assert "0.0000003" in printed, command
        assert not re.search(r'\d[eE]-\d|[ ,"-]300\b', printed), command
    assert ",0.000000300,0.000000300," in run("credits", "export", *USD).stdout  # not quoted
