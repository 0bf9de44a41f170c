import json

PRO = """name = "pró"
allowances.default = { amount = 200, every = "1 month" }
budgets = [{ each = "key:", max = 50 }]
rates.requests = { max_hits = 60, per = "1 minute" }
values.seats = 3
"""


def test_a_file_as_people_save_it_is_the_same_plan(run, tmp_path):
    def define(name, data):
        (tmp_path / name).write_bytes(data)
        return run("plan", "define", tmp_path / name)

    assert define("pro.toml", PRO.encode()).stdout == "Plan pró is now at revision 1.\n"
    shown = run("plan", "show", "pró", "--json").stdout
    for name, text in ("pro.toml", PRO), ("PRO.JSON", shown):
        for saved in (
            "\ufeff" + text,
            "\ufeff" + text.replace("\n", "\r\n"),
            text.replace("\n", "\r"),
            "\n" + text.replace("\n", " \t\n\n").rstrip(),
        ):
            assert "is unchanged" in define(name, saved.encode()).stdout, saved
    for encoding in "utf-16", "cp1252":
        assert "not UTF-8" in define("pro.toml", PRO.encode(encoding)).stderr

    rows = [row.split() for row in run("plan", "show", "pró").stdout.splitlines()]
    assert ["budgets", "default", "each", "key:,", "max", "50"] in rows
    assert ["values", "seats", "3"] in rows
    assert run("plan", "list").stdout.split()[-2:] == ["pró", "1"]


def test_a_bad_file_lists_every_problem_and_changes_nothing(run, weir, tmp_path):
    (file := tmp_path / "pro.toml").write_text(PRO.replace("= 3", "= -3") + "slot = 1", "utf-8")
    failed = run("plan", "define", file)
    assert failed.returncode == 1 and "values.seats" in failed.stderr and "slot:" in failed.stderr
    assert weir.plans() == []
    assert "cannot read" in run("plan", "define", tmp_path / "none.toml").stderr


def test_a_new_definition_can_apply_to_this_period(run, weir, tmp_path):
    weir.define_plan({"name": "pró", "allowances": {"default": {"amount": 1}}})
    weir.subscribe("u", "pró")
    (file := tmp_path / "pro.toml").write_text(PRO, "utf-8")
    defined = run("plan", "define", file, "--on-change", "keep_usage", "--json")
    assert json.loads(defined.stdout) == {"plan": "pró", "revision": 2, "changed": True}
    run("sweep")
    assert weir.credits("u").balance() == 200


def test_subscribing_and_leaving(run, weir):
    weir.define_plan({"name": "pro"}), weir.define_plan({"name": "free"})
    subscribe = "plan", "subscribe", "u"
    assert run(*subscribe, "pro", "--idempotency-key", "k").stdout == "u is on plan pro.\n"
    assert not json.loads(run(*subscribe, "pro", "--idempotency-key=k", "--json").stdout)["applied"]
    late = run(*subscribe, "free", "--as-of", "2020-01-01T00:00Z")
    assert late.returncode == 0 and late.stdout.startswith("Nothing changed")
    assert "then on plan free" in run(*subscribe, "free", "--on-change", "next_period").stdout
    assert "then on no plan" in run("plan", "unsubscribe", "u").stdout
    assert "still has subscribers" in run("plan", "drop", "pro").stderr
    assert run("plan", "unsubscribe", "u", "--on-change", "reset").stdout == "u is on no plan.\n"
    assert [run("plan", name, "pro").returncode for name in ("drop", "drop", "show")] == [0, 1, 1]
