"""Keeps the processes that jobs start from outliving the worker, or from acting as its child."""

import fcntl
import os
import resource
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any


def die() -> None:
    """Kills this child, and with it the process group that holds what its jobs have started."""
    os.killpg(0, signal.SIGKILL)


def die_with_supervisor(lifeline: int) -> None:
    """Has Linux kill the process group when this pipe closes. Only the supervisor holds it open.

    The child's listening thread would do the same, but not while a C call keeps the GIL.
    """
    os.set_inheritable(lifeline, False)
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def shield_from_signals(end: socket.socket) -> None:
    """Makes this process ignore two signals. Its forks get them as usual, and lose the `end`.

    A service manager sends SIGTERM to every process, but the supervisor decides when a child
    stops. The SIGALRM that cancels a job may arrive just after the job has ended.
    """
    shielded = (signal.SIGTERM, signal.SIGALRM)
    forking = threading.local()

    def ignore(*_: object) -> None:
        """SIG_IGN would be inherited by the programs that a job runs."""

    def hold_signals() -> None:
        # A signal that reached the fork before its handlers were reset would be lost.
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, shielded)

    def release_signals() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def reset() -> None:
        end.close()
        for number in shielded:
            if signal.getsignal(number) is ignore:
                signal.signal(number, signal.SIG_DFL)
        release_signals()

    for number in shielded:
        signal.signal(number, ignore)
    os.register_at_fork(before=hold_signals, after_in_parent=release_signals, after_in_child=reset)


def end_if_fork(child: int, error: BaseException | None = None) -> None:
    """Ends this process unless it is the `child`, with the status that a script would have."""
    if os.getpid() == child:
        return
    status = error.code if isinstance(error, SystemExit) else int(error is not None)
    with suppress(Exception):
        if error and not isinstance(error, SystemExit):
            traceback.print_exception(error)
        elif not isinstance(status, int | None):
            print(status, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status & 0xFF if isinstance(status, int) else int(status is not None))


def keeping_forks_inside(function: Callable[..., Any], is_async: bool) -> Callable[..., Any]:
    """A fork that left a job's function would run on through its middleware, and free its keys."""

    child = os.getpid()

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            end_if_fork(child, error)
            raise
        finally:
            end_if_fork(child)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        try:
            return await function(*args, **kwargs)
        except BaseException as error:
            end_if_fork(child, error)
            raise
        finally:
            end_if_fork(child)

    return wraps(function)(call_async if is_async else call)


def peak_megabytes() -> float:
    """The most memory that this process has had resident."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20
