"""Pools, sending and retries: the executors that reach the server."""
