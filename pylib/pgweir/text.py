"""Users' text on its way to a terminal or a log."""


def printable(text: str) -> str:
    """Escapes whatever could move the cursor, change the style or forge a line."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
