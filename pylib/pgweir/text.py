"""Users' text on its way to a terminal, a log or a page, and back."""

import json
import re
from typing import Any

_LONGEST_HEADLINE = 120


def printable(text: str) -> str:
    """Escapes whatever could move the cursor, change the style or forge a line."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def headline(error: str | None) -> str:
    """The line that names an error: after a traceback's last frame, or else the first.

    It ends in an ellipsis if the error's own message goes on.
    """
    frames = [*re.finditer(r'^  File ".*\n(?: .*\n)*', error := error or "", re.MULTILINE)]
    message = error[frames[-1].end() if frames else 0 :].strip()
    line = message.partition("\n")[0][:_LONGEST_HEADLINE]
    return line if line == message else f"{line} …"


def argument_value(written: str) -> Any:
    """The value of a job's argument as someone typed it: JSON, or else text."""
    try:
        return json.loads(written)
    except (RecursionError, ValueError):
        return written
