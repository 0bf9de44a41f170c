"""examples/tokens, driven over real HTTP."""

import json
import runpy
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import islice
from types import SimpleNamespace

import pytest

from pgweir.testing import run_due_jobs
from tests.support import ROOT, wait_until
from tests.web.serving import is_all_settled, serving


@pytest.fixture
def service(weir):
    service = SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "tokens" / "service.py")))
    with serving(service.app) as service.client, service.jobs.weir:
        yield service


def completion(key, max_tokens):
    body = {"prompt": "to be or not", "max_tokens": max_tokens}
    headers = {"Authorization": f"Bearer {key}"}
    return {"method": "POST", "url": "/completions", "json": body, "headers": headers}


def test_the_books_agree_after_hang_ups(service, weir, db):
    key = service.issue_key("acme", "pro")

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
    assert weir.check_admission(leases={"streams:acme": 1})
    assert weir.verify_credits() == []


def test_a_free_plan_meets_its_budget_its_allowance_and_its_rate(service):
    first, second = (service.issue_key("ann", "free") for _ in range(2))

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


def test_bad_requests_cost_nothing(service, weir):
    key = service.issue_key("ann", "free")
    assert service.client.request(**completion("wrong", 1)).status_code == 401
    assert service.client.request(**completion(key, -1)).status_code == 422
    assert weir.credits("ann").available() == 1000


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_any_json_that_the_route_takes_is_metered(service, weir, encoding):
    request = completion(service.issue_key("ann", "free"), 4)
    request["content"] = json.dumps(request.pop("json")).encode(encoding)
    request["headers"]["Content-Type"] = "application/json"
    assert service.client.request(**request).status_code == 200
    assert weir.credits("ann").balance() == 996


def test_the_audit_runs_every_night(service, weir_clock):
    assert run_due_jobs(service.jobs) == []
    weir_clock.advance(timedelta(days=1))
    assert [job.status for job in run_due_jobs(service.jobs)] == ["completed"]
