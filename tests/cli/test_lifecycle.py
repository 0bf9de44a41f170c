import json

import pytest

from pgweir import InvalidArgument, read_definition
from tests.listings import definition

TOML = """\
# Annonces publiées
name = "listing"
table = "listings"
key = "id"
column = "status"
initial = "draft"
states.draft = {}
states."très <b>\\"actif\\"" = { ttl = "1 day", expires_via = "end" }
transitions.end = { from = "*", to = "draft", run_by = "any", not_after = 2999-01-01T00:00:00Z }
"""


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "encoding"), [("a.toml", "utf-8-sig"), ("A.JSON", "utf-8-sig"), ("a.json", "utf-16")]
)
def test_a_file_as_editors_save_it_reads_like_a_clean_one(tmp_path, name, encoding, newline):
    text = (
        TOML if name == "a.toml" else json.dumps(definition(name="é"), indent=1, ensure_ascii=False)
    )
    (tmp_path / name).write_text(text, encoding="utf-8")
    clean = read_definition(tmp_path / name)
    (tmp_path / name).write_text(text, encoding=encoding, newline=newline)
    assert read_definition(tmp_path / name) == clean


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", b'{"max": 1, "max": 2}', "'max' appears twice"),
        ("a.json", b'{\n"a": 1,\n}', "line"),
        ("a.toml", b"\nname = \n", "line 2"),
        ("a.toml", TOML.encode("cp1252"), "not UTF-8"),
        ("a.json", b" " * 2**21, "1 MiB"),
    ],
    ids=range(5),
)
def test_a_bad_file_names_its_fault(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InvalidArgument, match=cause):
        read_definition(tmp_path / name)


def test_a_missing_file_is_one_line(cli, tmp_path):
    failed = cli("lifecycle", "define", tmp_path / "none.toml")
    assert (failed.returncode, failed.stderr.count("\n")) == (1, 1)
    assert "No such file" in failed.stderr


def test_validate_lists_errors_and_fails(listings, cli, tmp_path):
    (file := tmp_path / "a.json").write_text(json.dumps(definition(close={"cooldwn": "1 day"})))
    failed = cli("lifecycle", "validate", file)
    assert failed.returncode == 1
    assert "error: transitions.close.cooldwn: is an unknown key" in failed.stdout


def test_from_definition_to_pruning(listings, cli, tmp_path, weir_clock):
    listings.add(1, 2, 3, status='très <b>"actif"')
    listings.add(4, status="odd\x1b")
    (file := tmp_path / "a.toml").write_text(TOML, encoding="utf-8")
    assert "odd\\u001b" in cli("lifecycle", "define", file).stdout

    (shown := tmp_path / "b.json").write_text(cli("lifecycle", "show", "listing", "--json").stdout)
    assert "unchanged" in cli("lifecycle", "define", shown).stdout
    assert "expires_via" in cli("lifecycle", "show", "listing").stdout
    assert cli("lifecycle", "graph", "listing").stdout.splitlines()[2:] == [
        '    state "très#32;#60;b#62;#34;actif#34;" as s1',
        "    [*] --> s0",
        "    s1 --> s0: end",
    ]

    assert "Adopted 4" in cli("lifecycle", "adopt", "listing", "--batch-size", 3).stdout
    weir_clock.advance("1 day")
    assert "Swept 3" in cli("sweep").stdout
    weir_clock.advance("1 day")
    assert "a duration" in cli("prune", "--older-than", "90").stderr
    assert "Pruned 3" in cli("prune", "--older-than", "1 hour", "--batch-size", 2).stdout
