import json
from decimal import Decimal

import pytest

from pgweir import Weir


def test_unpaid_usage_is_listed_and_collected(run, db):
    db.call("configure_money", "usd", "USD", 2)
    credits = {"owner": "u", "amount": 0, "bucket": "usd", "spender": ["[red]k\x1b[2J"]}
    ticket = db.call("admit", {"credits": credits}, description="[red]hi\x1b[2J").ticket
    db.call("settle_admission", ticket, 150)
    wallet = "u", "--bucket", "usd", "--currency", "USD"

    unpaid = run("credits", "unpaid", *wallet, "--limit", 1)
    assert "1.50" in unpaid.stdout and "[red]hi\\x1b[2J" in unpaid.stdout
    assert "--after" in unpaid.stderr
    tickets = run("credits", "tickets", *wallet).stdout
    assert "settled" in tickets and "[red]k" in tickets and "\x1b" not in tickets + unpaid.stdout
    assert json.loads(run("credits", "tickets", *wallet, "--status=open", "--json").stdout) == []

    db.call("add_credits", "u", 100, bucket="usd")
    collected = run("credits", "collect", *wallet).stdout
    assert collected == "u usd: collected 1.00 USD, unpaid 0.50 USD, balance 0.00 USD\n"


def test_recording_usage(run, db):
    notes = "--occurred-at=2021-01-01T00:00Z", "--spender=key:1", "--metadata={}"
    command = "credits", "record-usage", "u\x1b", 5, "--idempotency-key=k", *notes
    assert run(*command).stdout == "u\\x1b default: -5, balance -5\n"
    assert json.loads(run(*command, "--json").stdout)["replayed"]
    assert db.value("select spender from weir.credit_entries") == ["key:1"]


def test_a_bad_line_of_lost_usage_holds_up_no_other(run):
    lines = '{"\\u001b": 1}\n\n{"owner": "u", "used": 5, "idempotency_key": "k"}\n'
    booked = run("credits", "record-lost-usage", input=lines)
    assert (booked.returncode, booked.stderr) == (1, "line 1: unknown argument: \\x1b\n")
    assert booked.stdout == "u default: charged 0 in all, unpaid 5\n"


def test_a_file_of_lost_usage_saved_on_windows_is_booked_whole(run, tmp_path):
    lines = [f'{{"owner": "zoë", "used": {n}, "idempotency_key": "k{n}"}}\r\n' for n in (5, 7)]
    (saved := tmp_path / "lost.jsonl").write_bytes("".join(lines).encode("utf-8-sig"))
    assert run("credits", "record-lost-usage", saved).stdout.splitlines() == [
        "zoë default: charged 0 in all, unpaid 5",
        "zoë default: charged 0 in all, unpaid 7",
    ]


@pytest.mark.parametrize("block", ["ticket", "hold"])
@pytest.mark.parametrize(("used", "charged"), [(7, 7), (Decimal("0.061"), Decimal("0.07"))])
def test_what_a_block_logs_is_booked_as_it_stands(weir_dsn, db, run, caplog, block, used, charged):
    def bucket_of(weir):
        return weir.credits("u") if used == 7 else weir.money("u", "USD", "usd")

    db.call("configure_money", "usd", "USD", 2)
    with Weir(weir_dsn) as weir:
        bucket = bucket_of(weir)
        bucket.add(100)
        notes = {
            "spender": ["key:1"],
            "description": 'record_lost_usage: {"a": 1}',
            "metadata": {"n": 1},
        }
        taken = weir.admit(bucket, 9, **notes) if block == "ticket" else bucket.hold(9, **notes)
        taken.used = used
        taken._give_up("the server is away")
    record, *_ = [record for record in caplog.records if hasattr(record, "usage")]
    logged = f"ERROR:pgweir:{record.getMessage()}"

    booked = run("credits", "record-lost-usage", input=logged)
    unit = "" if used == 7 else " USD"
    assert f"charged {charged}{unit} in all" in booked.stdout, booked.stderr
    with Weir(weir_dsn) as weir:
        assert weir.record_lost_usage(logged).replayed
        assert weir.record_lost_usage(record.usage).replayed
        assert bucket_of(weir).available() == 100 - charged
        assert bucket_of(weir).statement()[-1].spender == ["key:1"]
        assert weir.verify_credits() == []


def test_an_empty_answer_points_at_the_bucket_that_owes(run, db):
    db.call("configure_money", "usd", "USD", 2)
    assert run("credits", "unpaid", "u").stderr == ""
    ticket = db.call("admit", {"credits": {"owner": "u", "amount": 0, "bucket": "usd"}}).ticket
    db.call("settle_admission", ticket, 150)
    for command in "unpaid", "collect":
        elsewhere = run("credits", command, "u", "--json")
        assert "bucket 'usd' has 1.50 USD: add --bucket usd" in elsewhere.stderr
        json.loads(elsewhere.stdout)
        assert run("credits", command, "u", "--bucket", "usd").stderr == ""
