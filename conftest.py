import pytest

pytest.register_assert_rewrite("tests.listings", "tests.support", "tests.install.load")
pytest_plugins = [
    "pgweir.testing",
    "tests.fixtures",
    "tests.citus.support",
    "tests.install.releases",
]
