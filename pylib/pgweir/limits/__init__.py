"""Rate limits, leases and breakers."""
