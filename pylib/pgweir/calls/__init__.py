"""A call as a value, with its arguments and results, and what runs one. Nothing here does I/O."""
