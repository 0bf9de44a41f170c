"""Which exceptions count, for a retry or for a breaker."""

from collections.abc import Callable
from typing import Any

from pgweir.calls.values import wrong_type
from pgweir.errors import WeirError

Exceptions = type[BaseException] | tuple[type[BaseException], ...] | Callable[[Any], bool]
"""An exception class, a tuple of them, or a function that says whether an exception counts."""


class PermanentFailure(WeirError):
    """Raise this in a job or its middleware to bury the job now, whatever attempts it has left."""

    code = "permanent_failure"


def causes(error: BaseException) -> list[BaseException]:
    """The exceptions inside a group, such as a TaskGroup raises, or else the exception itself."""
    if isinstance(error, BaseExceptionGroup):
        return [cause for member in error.exceptions for cause in causes(member)]
    return [error]


def matcher(name: str, exceptions: Exceptions) -> Callable[[BaseException], bool]:
    """`exceptions` as a function. `name` is the argument to blame if it is something else.

    A group matches if any exception in it does.
    """
    if callable(exceptions) and not isinstance(exceptions, type):
        return lambda error: any(map(exceptions, causes(error)))
    classes = exceptions if isinstance(exceptions, tuple) else (exceptions,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in classes):
        raise wrong_type(name, "an exception class, a tuple of them, or a function", exceptions)
    return lambda error: any(isinstance(each, classes) for each in (error, *causes(error)))
