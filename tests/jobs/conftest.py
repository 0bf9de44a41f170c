import pytest

from pgweir import Jobs


@pytest.fixture
def jobs(weir_dsn):
    registry = Jobs(weir_dsn)
    yield registry
    registry.close()
