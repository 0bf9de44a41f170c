"""pgweir in Django. There is nothing to add to INSTALLED_APPS."""

from pgweir.contrib.django.connection import get_weir

__all__ = ["get_weir"]
