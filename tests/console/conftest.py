import pytest

from pgweir.contrib.console import Operator
from tests.console.support import Visitor


@pytest.fixture
def visitor(weir):
    return lambda authorize, weir=weir, **options: Visitor(weir, authorize, **options)


@pytest.fixture
def ann(visitor):
    return visitor(lambda request: Operator("ann", may_act=True))


@pytest.fixture
def bob(visitor):
    return visitor(lambda request: Operator("bob", may_act=True))
