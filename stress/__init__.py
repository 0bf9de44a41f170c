"""A mixed workload under kills and crashes, and its audit. Run it with `make stress`."""
