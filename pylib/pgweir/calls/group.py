"""Lets one method serve both clients: it builds a Call, and the group's executor runs it.

A method that takes more than that is an `async def`, which a plain client runs `at_once`.
"""

from collections.abc import Callable, Coroutine
from functools import wraps
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from pgweir.calls.call import Call, Dialogue
from pgweir.calls.executor import AsyncExecutor, Executor, at_once

T = TypeVar("T")
P = ParamSpec("P")
E = TypeVar("E", bound=Executor | AsyncExecutor, covariant=True)
Work = Call[T] | Dialogue[T] | Coroutine[Any, Any, T]


class CallGroup(Generic[E]):
    """A group of operations. Over an AsyncExecutor, each of them is awaited."""

    def __init__(self, executor: E) -> None:
        self._executor = executor


def executor_of(group: CallGroup[E]) -> E:
    """The executor of a client or transaction, for code that builds calls of its own."""
    return group._executor


if TYPE_CHECKING:

    class operation(Generic[P, T]):
        def __init__(self, build: Callable[Concatenate[Any, P], Work[T]]) -> None: ...
        @overload
        def __get__(self, group: CallGroup[Executor], owner: object) -> Callable[P, T]: ...
        @overload
        def __get__(
            self, group: CallGroup[AsyncExecutor], owner: object
        ) -> Callable[P, Coroutine[Any, Any, T]]: ...
        def __get__(self, group: object, owner: object) -> object: ...

else:

    def operation(build):
        def run(group, /, *args, **kwargs):
            return group._executor.run(build(group, *args, **kwargs))

        def perform(group, /, *args, **kwargs):
            work = build(group, *args, **kwargs)
            return at_once(work) if isinstance(group._executor, Executor) else work

        return wraps(build)(perform if iscoroutinefunction(build) else run)
