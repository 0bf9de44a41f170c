"""examples/marketplace: its README, and its admin in a real browser."""

import os
import shutil
import socket
import subprocess
import sys

import pytest

from tests.support import ROOT, wait_until
from tests.test_docs import run_examples

EXAMPLE = ROOT / "examples" / "marketplace"
FILL = """
from django.contrib.auth.models import User
from bazaar.models import Line, Listing, Order
from pgweir.contrib.django import get_weir
ann, bob = User.objects.create_superuser("ann", password="x"), User.objects.create(username="bob")
get_weir().credits(bob).add(50)
with Listing.importing():
    bike = Listing.objects.create(seller=ann, title="<i>Bike", price=40, status="live")
for _ in range(2):
    Line.objects.create(order=Order.objects.create(buyer=bob, seller=ann), listing=bike, price=40)
"""


def test_the_readme_runs(weir_cluster, empty_dsn, tmp_path):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    run_examples(EXAMPLE / "README.md", weir_cluster, empty_dsn, tmp_path)


@pytest.fixture
def site(weir_dsn, tmp_path):
    """The address of the admin, on a server of its own."""

    def is_up():
        assert server.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    setup = "from django.core.management import call_command as run\n"
    setup += f"run('makemigrations', '--check'); run('migrate', verbosity=0)\n{FILL}"
    setup += f"run('runserver', '127.0.0.1:{port}', '--noreload', '--skip-checks')"
    command = [sys.executable, "-B", EXAMPLE / "manage.py", "shell", "-c", setup]
    with subprocess.Popen(command, env=os.environ | {"PGWEIR_DSN": weir_dsn}) as server:
        try:
            wait_until(is_up)
            yield f"http://127.0.0.1:{port}/admin/"
        finally:
            server.kill()


def press(page, label):
    """Returns the messages of the next page."""
    with page.expect_navigation():
        page.get_by_role("button", name=label, exact=True).click()
    return " ".join(page.locator(".messagelist li").all_inner_texts())


def sign_in(page):
    page.fill("#id_username", "ann")
    page.fill("#id_password", "x")
    return press(page, "Log in")


@pytest.mark.slow
def test_two_moderators_on_one_order(browser, site, db):
    one, other, order = browser.new_page(), browser.new_page(), f"{site}bazaar/order/1/change/"
    one.goto(f"{site}bazaar/order/?status__exact=cart")
    sign_in(one)
    with one.expect_navigation():
        one.get_by_role("link", name="Order 1").click()
    other.goto(order)

    assert press(one, "Pay") == "Pay: done."
    assert "_changelist_filters=status" in one.url
    assert "Every line must be “Packed”, and 1 is not." in one.inner_text(".pgweir.panel")
    assert "Pay by ann on" in press(other, "Cancel")  # from a page that is out of date

    db.run("update bazaar_order set tracking_number = 'DHL 7' where id = 1")
    one.fill("#id_note", "fragile")
    assert "Someone changed Tracking number" in press(one, "Save and continue editing")
    other.fill("#id_note", "urgent")
    press(other, "Save and continue editing")
    assert "changed this to “fragile” meanwhile" in other.inner_text(".field-note")
    assert other.locator(".errornote").bounding_box()["y"] < 300
    press(other, "Save and continue editing")
    stored = db.row("select note, tracking_number, status from bazaar_order where id = 1")
    assert stored == ("urgent", "DHL 7", "paid")

    one.goto(order.replace("/1/", "/2/"))
    text = one.inner_text(".pgweir.panel")
    assert "In the cart" in text and "bob needs 40 credits, and has 10 credits." in text
    browser.clear_cookies(name="sessionid")
    press(one, "Freeze")
    assert "Nothing was done" in sign_in(one)

    one.goto(f"{site}bazaar/order/")
    other.goto(order)
    other.fill(".pgweir [name=reason]", "suspected fraud")
    assert press(other, "Freeze") == "Freeze: done."
    one.check("#action-toggle")
    one.select_option("[name=action]", "unfreeze")
    with one.expect_navigation():
        one.click("[name=index]")
    refusals = one.inner_text(".messagelist")
    assert "(suspected fraud)" in refusals and "It is not frozen." in refusals

    other.set_viewport_size({"width": 360, "height": 700})
    assert other.evaluate("document.documentElement.scrollWidth") == 360
    rows = other.locator(".pgweir.panel tbody tr").all()
    assert len(rows) == 3 and all(row.bounding_box()["height"] < 50 for row in rows)

    stamp = "select published_at from bazaar_listing"
    before = db.value(stamp)
    one.goto(f"{site}bazaar/listing/1/change/")
    one.fill("#id_price", "41")
    assert "Meanwhile" not in press(one, "Save")
    assert db.value(stamp) == before
