"""Lifecycles on the application's own tables."""
