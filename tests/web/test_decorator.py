"""The Django decorator, under real WSGI and ASGI servers."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from pgweir import Weir
from pgweir.cluster import Cluster
from pgweir.schema import migrate
from tests.support import wait_until
from tests.web.serving import is_all_settled, unread


@pytest.fixture
def client(server, weir_dsn, tmp_path):
    with site_on(server, weir_dsn, tmp_path) as client:
        yield client


@contextmanager
def site_on(server, weir_dsn, tmp_path):
    command = [sys.executable, "-u", Path(__file__).with_name("django_site.py"), server]
    environment = {**os.environ, "PGWEIR_DSN": weir_dsn}
    with subprocess.Popen(command, env=environment, cwd=tmp_path, stdout=subprocess.PIPE) as site:
        try:
            url = f"http://127.0.0.1:{int(site.stdout.readline())}"
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                yield client
        finally:
            site.kill()


@pytest.fixture
def charged(weir, db):
    """Waits for every ticket to be settled, and gives what was charged since the last call."""
    account = weir.credits("ann")
    account.add(100_000)

    def since_last():
        wait_until(lambda: is_all_settled(db))
        amount = 100_000 - account.balance()
        account.set(100_000)
        return amount

    return since_last


@pytest.mark.parametrize("server", ["wsgi", "asgi"])
def test_every_kind_of_view_pays_once(client, charged, weir):
    first = client.get("/plain")
    assert first.headers["RateLimit"].startswith('"calls";r=99;t=')
    assert charged() == 3
    for path, status, cost in [
        ("/async_plain", 200, 3),
        ("/async_demand", 200, 3),
        ("/plain?fail", 500, 3),
        ("/async_plain?fail", 500, 3),
        ("/stream?n=4", 200, 4),
        ("/async_stream?n=4", 200, 4),
        ("/stream?n=4&replace", 200, 0),
        ("/atomic", 200, 4),
        ("/atomic?fail", 500, 3),
        ("/class", 200, 3),
        ("/dispatch", 200, 3),
        ("/template", 200, 3),
        ("/stacked", 200, 3),
        ("/named", 200, 5),
        ("/free", 200, 0),
        ("/refusing", 503, 0),
        ("/serving", 200, 0),
    ]:
        assert (client.get(path).status_code, charged()) == (status, cost), path

    weir.credits("ann").set(9)
    for path in ("/plain", "/async_plain", "/dispatch"):
        refused = client.get(path)
        assert (refused.status_code, refused.json()["code"]) == (402, "insufficient_credits")


@pytest.mark.parametrize(("server", "view"), [("wsgi", "stream"), ("asgi", "async_stream")])
def test_a_stream_keeps_its_ticket_until_the_client_hangs_up(client, charged, view):
    with client.stream("GET", f"/{view}?n=100000") as response:
        lines = response.iter_lines()
        assert [next(lines), next(lines)] == ["t", "t"]
        refused = client.get("/plain")
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    assert 2 <= charged() < 100_000
    assert client.get("/plain").status_code == 200


@pytest.mark.parametrize("server", ["asgi"])
def test_a_hang_up_before_the_response_settles(client, charged, db):
    with unread(client, "/async_plain?wait"):
        wait_until(lambda: not is_all_settled(db))
    assert charged() in (0, 3)  # The hang-up may come before the view's first line.

    with db.transaction():
        db.run("select pg_advisory_xact_lock(1)")
        with unread(client, "/stream?n=0&wait"):
            wait_until(lambda: db.value("select count(*) from pg_locks where not granted"))
        client.get("/free")  # By its answer, the server has seen the hang-up.
    assert charged() == 3


@pytest.mark.parametrize("server", ["wsgi"])
def test_stacked_decorators_add_up_and_refuse_together(client, charged, weir):
    admitted = client.get("/stacked")
    assert admitted.headers["RateLimit-Policy"] == '"address";q=50;w=3600, "calls";q=100;w=3600'
    assert charged() == 3

    weir.credits("ann").set(0)
    refused = client.get("/stacked")
    assert (refused.status_code, refused.json()) == (402, {"errors": ["insufficient_credits"]})
    assert refused.headers["RateLimit"].startswith('"address";r=49;')
    assert weir.rate_limit("address", 50, "1 hour").check().remaining == 49
    assert weir.check_admission(leases={"address": 1})


@pytest.mark.parametrize("server", ["wsgi", "asgi"])
def test_a_failure_that_cost_nothing_may_be_retried(client, charged):
    for way, status in [("raising", 500), ("status", 502), ("template", 500)]:
        urls = f"/keyed?key={way}&by={way}", f"/keyed?key={way}", f"/keyed?key={way}"
        assert [client.get(url).status_code for url in urls] == [status, 200, 409]
        assert charged() == 3


@pytest.mark.slow
def test_what_is_served_in_an_outage_is_billed_afterwards(tmp_path):
    with Cluster({"fsync": "off"}) as cluster, Weir(cluster.dsn(), pool_size=0) as weir:
        migrate(cluster.dsn())
        weir.credits("ann").add(100)
        with site_on("wsgi", cluster.dsn(), tmp_path) as client:
            assert client.get("/plain").status_code == 200
            cluster.stop()
            assert client.get("/plain").status_code == 503
            assert client.get("/serving_by_default_client").status_code == 200
            cluster.start()
            wait_until(lambda: weir.credits("ann").balance() == 94, 30)
