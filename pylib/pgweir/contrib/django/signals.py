"""Sent inside the move's transaction, by models and querysets. SQL and the sweep send none.

Each has the model as `sender`, and `instance`, `lifecycle`, `source`, `target` and `user`.
"""

from django.db.models.signals import ModelSignal

pre_transition = ModelSignal(use_caching=True)
"""Before the database is asked, so the move may yet be denied. It also has `name`."""

post_transition = ModelSignal(use_caching=True)
"""After a move, but not after a replay of one. It also has `name` and `result`."""

post_rollback = ModelSignal(use_caching=True)
"""After a rollback. It also has `result`."""
