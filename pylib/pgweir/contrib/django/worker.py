"""What each process of a worker imports: it sets Django up, and finds the project's jobs."""

import django

from pgweir.contrib.django.jobs import discover_jobs

django.setup()
jobs = discover_jobs()
