"""Run by pytest-django, which builds no test database for tests that ask for none."""

import pytest

from mailer.jobs import sign_up


def test_a_job_does_not_reach_the_real_database():
    with pytest.raises(RuntimeError, match="Database access not allowed"):
        sign_up.enqueue("ann")
