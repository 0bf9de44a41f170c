"""The parts of `scripts.build_migration`."""
