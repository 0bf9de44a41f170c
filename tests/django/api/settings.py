"""The marketplace of examples/, for checking what pgweir gives Django REST Framework."""

from bazaar.settings import *  # noqa: F403
from bazaar.settings import DATABASES

DATABASES["default"]["ATOMIC_REQUESTS"] = True
