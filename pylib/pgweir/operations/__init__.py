"""Settings, access and upkeep."""
