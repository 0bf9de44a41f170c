import json


def test_writing_and_reading(cli):
    assert (
        "balance 100" in cli("credits", "add", "u", 100, "--description", "[red]hi\x1b[2J").stdout
    )
    assert json.loads(cli("credits", "deduct", "u", 30, "--json").stdout)["balance"] == 70
    assert "balance -5" in cli("credits", "set", "u", -5, "--allow-overdraft").stdout
    assert json.loads(cli("credits", "balance", "u", "--json").stdout) == [
        {"bucket": "default", "balance": -5, "available": -5}
    ]
    assert "[red]hi\\x1b[2J" in cli("credits", "statement", "u").stdout


def test_a_refusal_is_one_line_and_a_failure(cli):
    refused = cli("credits", "deduct", "u", 30)
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert "insufficient credits" in refused.stderr


def test_verify_fails_on_a_disagreement(cli, db):
    db.call("add_credits", "u", 1)
    assert cli("credits", "verify").returncode == 0
    db.run("update weir_private.credit_owners set version = 0")
    failed = cli("credits", "verify", "--json")
    assert (failed.returncode, json.loads(failed.stdout)[0]["problem"]) == (1, "version")
