from contextlib import nullcontext

from django.db import models

from pgweir.compat.django_model import HookedModel

heard = []


class Note(HookedModel):
    text = models.TextField()
    fixed = models.TextField()

    def _before_bulk_write(self, names):
        heard.append(names)

    def _loading_fixture(self, using):
        return nullcontext(heard.append(using))

    def _values_to_update(self, model, using, values):
        heard.append((model, using))
        return [value for value in values if value[0].name != "fixed"]
