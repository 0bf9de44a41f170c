"""Where telemetry plugs in."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

from pgweir.calls.call import Call, Dialogue

T = TypeVar("T")


class Observer(Protocol):
    """Is told of every call, failed attempt and job in the process."""

    def calling(self, call: Call[T] | Dialogue[T]) -> AbstractContextManager[Call[T] | Dialogue[T]]:
        """Surrounds a call with its retries and its decoding, and gives the call to send."""

    def attempt_failed(self, error: Exception) -> None:
        """Hears of each error in a retry loop, whether or not another attempt follows."""

    def running(
        self, claim: Mapping[str, Any]
    ) -> AbstractContextManager[Callable[[Mapping[str, Any]], None]]:
        """Surrounds one run of a job, and gives the function to tell its outcome to."""


current: Observer | None = None
