"""examples/tokens, driven over real HTTP."""

import hmac
import json
import re
import runpy
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from itertools import islice
from types import SimpleNamespace

import pytest

from pgweir.testing import run_due_jobs
from tests.support import ROOT, wait_until
from tests.web.serving import is_all_settled, serving

JANUARY = datetime(2025, 1, 20, tzinfo=UTC)


@pytest.fixture
def service(weir, monkeypatch):
    monkeypatch.setenv("WEBHOOK_SECRET", "whisper")
    monkeypatch.setenv("ADMIN_TOKEN", "boss")
    service = SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "tokens" / "service.py")))
    service.set_up()
    with serving(service.app) as service.client, service.jobs.weir:
        yield service


def pay(service, customer, plan, day=1, secret=b"whisper"):
    event = {"customer": customer, "plan": plan, "created": JANUARY.replace(day=day).isoformat()}
    body = json.dumps(event).encode()
    signature = hmac.new(secret, body, "sha256").hexdigest()
    headers = {"X-Signature": signature, "Content-Type": "application/json"}
    return service.client.post("/payments", content=body, headers=headers)


def close(service, month, token="boss"):
    headers = {"Authorization": f"Bearer {token}"}
    return service.client.post(f"/months/{month}/close", headers=headers)


def completion(key, max_tokens):
    body = {"prompt": "to be or not", "max_tokens": max_tokens}
    headers = {"Authorization": f"Bearer {key}"}
    return {"method": "POST", "url": "/completions", "json": body, "headers": headers}


def test_the_books_agree_after_hang_ups(service, weir, db):
    key = service.issue_key("acme")
    pay(service, "acme", "pro")

    def read(lines, most):
        with service.client.stream(**completion(key, most)) as response:
            assert response.status_code == 200
            return len(list(islice(response.iter_lines(), lines)))

    with ThreadPoolExecutor(6) as pool:
        received = list(pool.map(read, [None, 0, 5] * 6, [20, 1000, 1000] * 6))
    wait_until(lambda: is_all_settled(db))

    account = weir.credits("acme")
    charged = 1_000_000 - account.balance()
    assert received == [20, 0, 5] * 6
    assert sum(received) <= charged < 6 * 20 + 12 * 1000
    assert account.available() == account.balance()
    assert [(budget.used, budget.held) for budget in account.budgets()] == [(charged, 0)]
    assert db.rows("select key from weir.leases") == []
    assert weir.verify_credits() == []


def test_a_free_plan_meets_its_budget_its_allowance_and_its_rate(service):
    first, second = (service.issue_key("ann") for _ in range(2))

    def ask(key, most):
        response = service.client.request(**completion(key, most))
        return response.status_code if response.is_success else response.json()["code"]

    assert [ask(first, 10), ask(first, 595), ask(second, 995)] == [
        200,
        "budget_exceeded",
        "insufficient_credits",
    ]
    assert [ask(second, 1) for _ in range(5)] == [200] * 4 + ["rate_limited"]
    balance = service.client.get("/balance", headers={"Authorization": f"Bearer {first}"})
    assert balance.json() == {"tokens": 986}


def test_the_plan_s_rates_and_slots_apply_under_their_names(service, weir, weir_clock):
    key = service.issue_key("ann")
    service.client.request(**completion(key, 3))
    headers = service.client.request(**completion(key, 10)).headers
    assert headers["RateLimit-Policy"] == '"requests";q=5;w=60, "tokens";q=2000;w=60'
    assert re.findall(r'"(\w+)";r=(\d+)', headers["RateLimit"]) == [
        ("requests", "3"),
        ("tokens", "1987"),
    ]
    with weir.admit(weir.credits("ann"), 1):  # takes Free's only stream
        assert service.client.request(**completion(key, 1)).json()["code"] == "lease_held"


def test_payment_events_may_come_twice_and_out_of_order(service):
    key = service.issue_key("ann")

    def after(plan, day):
        applied = pay(service, "ann", plan, day).json()["applied"]
        policy = service.client.request(**completion(key, 1)).headers["RateLimit-Policy"]
        return applied, policy.split(";")[1]

    assert [after("pro", 2), after("pro", 2), after("free", 1)] == [
        (True, "q=600"),
        (False, "q=600"),
        (False, "q=600"),
    ]
    key = service.issue_key("ann")  # does not put her back on Free
    assert pay(service, "ann", "free", 9, secret=b"wrong").status_code == 401
    assert pay(service, "ann", "gold", 9).json() == {"code": "unknown_plan"}
    assert [after("pro", 2), after("free", 4), after("pro", 3)] == [
        (False, "q=600"),
        (True, "q=5"),
        (False, "q=5"),
    ]


def test_a_closed_month_has_the_overage_to_invoice(service, weir, weir_clock):
    weir_clock.set(JANUARY)
    pay(service, "acme", "pro")  # before it has a key
    acme, ann = service.issue_key("acme"), service.issue_key("ann")
    weir.credits("acme").deduct(999_990)
    for key, tokens in (acme, 25), (ann, 4):
        assert service.client.request(**completion(key, tokens)).status_code == 200
    assert close(service, "2025-01").json() == {"code": "invalid_instant"}

    weir_clock.advance("1 month")
    assert close(service, "2025-01", token=acme).status_code == 401
    assert close(service, "january").status_code == 422
    january = close(service, "2025-01").json()
    assert january["overage"] == {"acme": 15}
    assert [
        (m["movement"], m["source"], m["amount"]) for m in january["roll_forward"] if m["amount"]
    ] == [
        ("allowances", None, 1_001_000),
        ("overage", None, 15),
        ("spent", "allowance", -1_000_004),
        ("spent", "overage", -15),
        ("closing", None, 996),
    ]

    weir.credits("acme").record_usage(1_000_007, JANUARY)  # comes late
    weir_clock.advance("1 month")
    assert close(service, "2025-02").json()["overage"] == {"acme": 7}
    assert close(service, "2025-01").json() == january


def test_bad_requests_cost_nothing(service, weir):
    key = service.issue_key("ann")
    assert service.client.request(**completion("wrong", 1)).status_code == 401
    assert service.client.request(**completion(key, -1)).status_code == 422
    assert weir.credits("ann").available() == 1000


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_any_json_that_the_route_takes_is_metered(service, weir, encoding):
    request = completion(service.issue_key("ann"), 4)
    request["content"] = json.dumps(request.pop("json")).encode(encoding)
    request["headers"]["Content-Type"] = "application/json"
    assert service.client.request(**request).status_code == 200
    assert weir.credits("ann").balance() == 996


def test_the_audit_runs_every_night(service, weir_clock):
    assert run_due_jobs(service.jobs) == []
    weir_clock.advance(timedelta(days=1))
    assert [job.status for job in run_due_jobs(service.jobs)] == ["completed"]
