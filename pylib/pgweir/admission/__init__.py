"""Admission: one decision on the credits, rates and slots that a request needs."""
