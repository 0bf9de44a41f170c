"""A backend for Django's Tasks, whose tasks are jobs in the project's queue."""

from pgweir.contrib.django.tasks.backend import WeirBackend

__all__ = ["WeirBackend"]
