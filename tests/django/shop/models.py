from django.db import models

from pgweir.contrib.django.models import LifecycleMixin


class Listing(LifecycleMixin):
    title = models.CharField(max_length=100)
    seller = models.IntegerField(default=1)
    status = models.CharField(max_length=20, default="draft")
    published_at = models.DateTimeField(null=True, blank=True)

    def __str__(self):
        return self.title
