"""`pgweir console --example`, as `make console` starts it, in a real browser."""

import re
import subprocess
import sys
from urllib.parse import urljoin, urlsplit

import httpx
import pytest

from pgweir.console import site

pytestmark = pytest.mark.slow


@pytest.fixture
def address():
    command = [sys.executable, "-m", "pgweir", "console", "--example", "--port=0", "--actor=ann"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.terminate()


def keeps_strangers_out(address):
    home, secret = address.split("?")
    with httpx.Client(trust_env=False, timeout=30) as client:
        assert urlsplit(home).hostname == "127.0.0.1"
        assert client.get(home).status_code == client.get(f"{home}?{secret}x").status_code == 403
        assert client.get(address, headers={"host": "rebound.test"}).status_code == 400


class Tour:
    def __init__(self, page):
        self.page, self.seen, self.complaints = page, {}, []
        page.on("console", lambda message: self.complaints.append(message.text))

    def follow(self, name, role="link", **fields):
        """Fills the fields in, presses by keyboard, and returns the text of the next page."""
        for label, value in fields.items():
            self.page.get_by_label(re.compile(f"^{label}")).fill(value)
        with self.page.expect_navigation():
            self.page.get_by_role(role, name=re.compile(f"^{name}")).first.press("Enter")
        self.seen[urlsplit(self.page.url).path[1:] or "overview"] = self.page.url
        return " ".join(self.page.inner_text("main").split())


def test_a_day_on_call(address, browser):
    keeps_strangers_out(address)
    (page := browser.new_page()).goto(address)
    follow = (tour := Tour(page)).follow
    assert "secret" not in page.url
    assert "login:fennel rate per day 5 of 5 refusing" in follow("Overview")
    follow("Customers"), follow("Search", "button", Owner="cobalt"), follow("org:cobalt")
    assert "It would be refused" in follow("Try it", "button", Amount="5")
    follow("Add…", "button", Credit="400")
    assert "Added 400.00 USD" in follow("Add 400", "button", Reason="Outage")
    assert "It would get through" in follow("Try it", "button", Amount="5")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert '400.00,400.00,"","Outage"' in download.value.path().read_text()
    follow("Refund…")
    assert "Refunded" in follow("Refund", "button", Reason="A runaway script")
    follow("Plans and books"), follow("3 subscribers"), follow("Plans and books"), follow("Books")
    assert "closing" in follow("Roll forward", "button")
    follow("Jobs"), follow("Queues"), follow("Resume…"), follow("Resume queue", "button")
    assert "report:acme" in follow("Schedules")
    follow("Groups"), follow("1 buried")
    assert "unclosed tag <price>" in follow("import_catalog")
    follow("Retry…")
    assert "Queued job" in follow("Retry the job", "button")
    follow("Lifecycles")
    assert "approve" in follow("listing")
    assert "Reported as a fake" in follow("Show its history", "button", **{"A subject": "7"})
    follow("Limits"), follow("Search", "button", **{"Any part": "fennel"}), follow("Reset…")
    assert "Reset the rate login:fennel" in follow("Reset this", "button")
    assert tour.seen.keys() >= site.PAGES.keys()

    page.goto(urljoin(address, "add-credit?owner=two%0Alines&bucket=default&amount=1"))
    follow("Add 1", "button", Reason="A key with a line break")
    follow("Add…", "button", Credit="2"), follow("Add 2", "button", Reason="To the same owner")
    assert "owner=two%0Alines" in page.url

    page.set_viewport_size({"width": 375, "height": 700}), page.emulate_media(color_scheme="dark")
    for name in site.PAGES:
        page.goto(tour.seen[name])
        assert page.evaluate("document.documentElement.scrollWidth") <= 375, name
    assert (
        page.evaluate("getComputedStyle(document.documentElement).backgroundColor")
        == "rgb(18, 21, 26)"
    )
    assert tour.complaints == []
