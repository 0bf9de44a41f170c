"""Reads the statements of sql/, and tells which piece of code each one makes."""

import re
from collections.abc import Iterator

_TOKEN = re.compile(r"--.*|'[^']*'|\"[^\"]*\"|(\$\w*\$)(?s:.*?)\1|;")
_CODE = re.compile(
    r"^(create|comment on) (function|procedure|view|type) (\w+\.\w+)\b(?! as enum)", re.MULTILINE
)


def statements(script: str) -> Iterator[str]:
    """Splits at each semicolon that is outside quotes and comments."""
    start = 0
    for token in _TOKEN.finditer(script):
        if token[0] == ";":
            yield script[start : token.end()].strip()
            start = token.end()


def code_statements(script: str) -> Iterator[tuple[str, str, str]]:
    """The verb, the key and the text of each statement that creates or comments on code.

    A key is as in `catalog.read_code`, such as "function weir.add_credits".
    """
    for statement in statements(script):
        bare = re.sub(r"\A(\s*--.*\n)*\s*", "", statement)
        if match := _CODE.match(bare):
            yield match[1], f"{match[2]} {match[3]}", bare
