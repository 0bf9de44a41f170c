"""pgweir in Django. Add "pgweir.contrib.django" to INSTALLED_APPS."""

from pgweir.contrib.django.connection import get_weir

__all__ = ["get_weir"]
