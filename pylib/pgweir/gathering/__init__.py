"""Executors that send concurrent calls together, and keep a locked key to one connection."""
