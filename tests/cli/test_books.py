import csv
import io
import json
from datetime import UTC, datetime

APRIL_IN_BERLIN = datetime(2025, 3, 31, 22, tzinfo=UTC)


def test_the_roll_forward(run, weir, weir_clock):
    def added(*options):
        lines = json.loads(run("credits", "report", "--json", *options).stdout)
        return sum(line["amount"] for line in lines if line["movement"] == "added")

    weir_clock.set(APRIL_IN_BERLIN)
    weir.credits("u").add(5, category="=1+1"), weir.credits("v").add(2)
    weir_clock.set(datetime(2025, 6, 1, tzinfo=UTC))
    berlin = "--time-zone", "Europe/Berlin"
    assert (added("--month", "2025-03"), added("--month", "2025-03", *berlin)) == (7, 0)
    assert (added("--month", "2025-04", *berlin), added("--month", "2024-12")) == (7, 0)
    assert added("--since", "2025-04-01", *berlin, "--owner", "v") == 2
    assert added("--since", "2025-01-01", "--until", "2025-03-31T22:00Z") == 0
    assert added("--since", "2025-01-01", "--bucket", "other") == 0

    march = "credits", "report", "--month", "2025-03"
    assert ["added", "'=1+1", "5", ""] in csv.reader(io.StringIO(run(*march, "--csv").stdout))
    assert run(*march).stdout.split()[-2:] == ["closing", "7"]
    for bad in [
        march[:2],
        (*march[:3], "2025-13"),
        (*march[:3], "9999-12"),
        (*march, "--until", "2025-04-01"),
        (*march, "--csv", "--json"),
    ]:
        assert run(*bad).returncode == 2


def test_closing_asks_first(run, weir):
    close = "credits", "close", "2025-04-01"
    assert "needs a zone" in run(*close, "--yes").stderr
    for answer in "n\n", "":
        assert run(*close, "--time-zone", "UTC", input=answer).returncode == 1
    assert weir.books_closed_until() is None
    assert run(*close, "--time-zone", "Europe/Berlin", "--yes").returncode == 0
    assert weir.books_closed_until() == APRIL_IN_BERLIN
    assert run("credits", "close", "2025-01-01T00:00Z", input="y\n").stderr.count("Error: ") == 1
