"""A throttle that counts in the database."""

import hashlib
from datetime import timedelta
from typing import Any

from rest_framework import throttling

from pgweir.contrib.django import get_weir
from pgweir.contrib.django.tenants import tenant_of
from pgweir.limits.rates import RateLimitExceeded
from pgweir.problems import SOON_SECONDS, seconds_until


class RateThrottle(throttling.UserRateThrottle):  # type: ignore[misc]
    """DRF's throttle for each user, or else each address, but exact under any race.

    It takes its `rate`, or that of its `scope`, or of the view's `throttle_scope`. To count as
    another of DRF's throttles does, list that one before this among a class's bases.
    """

    def __init__(self) -> None:
        self._wait: int | None = None  # The rate may depend on the view, so it is read later.

    def allow_request(self, request: Any, view: Any) -> bool:
        if self.scope == throttling.UserRateThrottle.scope:  # type: ignore[has-type]
            self.scope = getattr(view, "throttle_scope", None) or "user"
        most, seconds = self.parse_rate(getattr(self, "rate", None) or self.get_rate())
        if most is None or (key := self.get_cache_key(request, view)) is None:
            return True
        weir = get_weir()
        if len(key := f"{tenant_of(weir.connection) or ''}/{key}".removeprefix("/")) > 250:
            key = hashlib.sha256(key.encode()).hexdigest()  # An address comes from a header.
        try:
            return bool(weir.rate_limit(key, most, timedelta(seconds=seconds)).spend())
        except RateLimitExceeded as refusal:
            if refusal.retry_at:
                self._wait = max(seconds_until(refusal.retry_at), SOON_SECONDS)
            return False

    def wait(self) -> int | None:
        return self._wait
