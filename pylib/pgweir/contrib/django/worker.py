"""What each process of a worker imports: it sets Django up, and finds every app's jobs.py."""

import django
from django.conf import settings
from django.utils.module_loading import autodiscover_modules, import_string

django.setup()
autodiscover_modules("jobs")
jobs = import_string(getattr(settings, "PGWEIR_JOBS", "pgweir.contrib.django.jobs.jobs"))
