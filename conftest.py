import pytest

pytest.register_assert_rewrite("tests.listings", "tests.support")
pytest_plugins = ["pgweir.testing", "tests.fixtures", "tests.citus.support"]
