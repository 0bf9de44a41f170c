"""How a call reaches PostgreSQL. Nothing here knows about any one subject."""
