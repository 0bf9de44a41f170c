"""The client programs. Each is run with the journal's path and a seed, until it is stopped."""
