"""Chooses, call by call, between Django's connection, a TestCase's, and pgweir's own."""

from django.db import connections

from pgweir.adapters.django import DjangoLink
from pgweir.adapters.django_test_case import in_test_case
from pgweir.calls.executor import AsyncExecutor, Forwarding
from pgweir.db.borrowed import Borrowed
from pgweir.db.owned import Owned


class JoiningTestCase(Forwarding):
    """Commits each call, except under a TestCase. It serves async code, which has no `atomic()`."""

    def __init__(self, alias: str, own: AsyncExecutor, owned: Owned) -> None:
        super().__init__(own)
        self._alias, self._options, self._side = alias, owned.options, owned.side

    def _current(self) -> AsyncExecutor:
        # Under a TestCase the first executor reaches the same transaction, from async code too.
        return in_test_case(self._alias, self._options) or self._outside_test_case()

    def _outside_test_case(self) -> AsyncExecutor:
        return self._inner


class JoiningAtomic(JoiningTestCase):
    """Also joins the calling thread's `atomic()` block, if there is one."""

    def on_connection(self) -> AsyncExecutor:
        """An executor on this thread's connection."""
        return Borrowed(DjangoLink(connections[self._alias]), self._options, self._side)

    def _outside_test_case(self) -> AsyncExecutor:
        return self.on_connection() if connections[self._alias].in_atomic_block else self._inner
