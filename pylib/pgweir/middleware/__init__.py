"""Middleware for jobs and for any other function. Its state is in PostgreSQL."""
