import json


def test_writing_and_reading(run):
    assert (
        "balance 100" in run("credits", "add", "u", 100, "--description", "[red]hi\x1b[2J").stdout
    )
    assert json.loads(run("credits", "deduct", "u", 30, "--json").stdout)["balance"] == 70
    assert "balance -5" in run("credits", "set", "u", -5, "--allow-overdraft").stdout
    assert json.loads(run("credits", "balance", "u", "--json").stdout) == [
        {"bucket": "default", "balance": -5, "available": -5}
    ]
    assert "[red]hi\\x1b[2J" in run("credits", "statement", "u").stdout


def test_a_refusal_is_one_line_and_a_failure(run):
    refused = run("credits", "deduct", "u", 30)
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert "insufficient credits" in refused.stderr


def test_verify_fails_on_a_disagreement(run, db):
    db.call("add_credits", "u", 1)
    assert run("credits", "verify").returncode == 0
    db.run("update weir_private.credit_owners set version = 0")
    failed = run("credits", "verify", "--json")
    assert (failed.returncode, json.loads(failed.stdout)[0]["problem"]) == (1, "version")


def test_a_grant_with_terms_is_revoked(run, weir):
    run("credits", "add", "u", 100, "--priority", 10, "--category", "paid")
    run("credits", "add", "u", 5, "--starts-at", "2999-01-01T00:00Z")
    paid, later = weir.credits("u").grants()
    assert (paid.priority, paid.category, later.starts_at.year) == (10, "paid", 2999)
    weir.credits("u").deduct(60)
    assert "-10, balance 30" in run("credits", "revoke", "u", paid.entry_id, 10).stdout
    assert "balance -60" in run("credits", "revoke", "u", paid.entry_id, "--into-debt").stdout


def test_an_owner_is_summarised_and_closed(run, weir):
    weir.define_plan({"name": "pro", "allowances": {"default": {"amount": 9}}, "values": {"n": 3}})
    weir.subscribe("u\x1b", "pro")
    weir.credits("u\x1b").set_budget([], 5)
    weir.credits("u\x1b").hold(2, description="[red]hi\x1b")
    shown = run("credits", "summary", "u\x1b").stdout
    for part in "on plan pro.", "Values", "Allowances", "Budgets", "Grants", "[red]hi\\x1b":
        assert part in shown

    declined = run("credits", "close-owner", "u\x1b", input="n\n")
    assert declined.returncode == 1 and weir.subscription("u\x1b")
    assert "\x1b" not in shown + declined.stderr
    assert run("credits", "close-owner", "u\x1b", input="y\n").returncode == 0
    assert json.loads(run("credits", "summary", "u\x1b", "--json").stdout)["subscription"] is None
