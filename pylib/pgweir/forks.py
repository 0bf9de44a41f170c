"""What a forked child must forget."""

import os
from collections.abc import Callable


def after_fork(forget: Callable[[], object]) -> None:
    """Calls `forget` in each child that is forked from now on."""
    if hasattr(os, "register_at_fork"):  # Windows has no forks.
        os.register_at_fork(after_in_child=forget)
