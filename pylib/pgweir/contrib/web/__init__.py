"""What the ASGI middleware and the Django decorator share."""

from pgweir.admission.unmetered import Unmetered
from pgweir.contrib.web.answers import Refusal
from pgweir.contrib.web.bills import RequestTicket
from pgweir.contrib.web.demands import Demand, Rate
from pgweir.contrib.web.outages import WhenUnavailable

__all__ = ["Demand", "Rate", "Refusal", "RequestTicket", "Unmetered", "WhenUnavailable"]
