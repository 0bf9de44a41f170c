"""Admission requests for tests."""


def rate(key, max_hits, cost=1, per="1 minute"):
    return {"key": key, "max_hits": max_hits, "per": per, "cost": cost}


def request(amount=100, *, rpm=60, tpm=1000, slots=4, **credits):
    """A request with every part. It reserves `amount` of both credits and tokens."""
    return {
        "credits": {"owner": "org", "amount": amount, **credits},
        "rates": [rate("rpm", rpm), rate("tpm", tpm, amount or 1)],
        "leases": [{"key": "streams", "slots": slots}],
    }
