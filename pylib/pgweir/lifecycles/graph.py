"""A lifecycle as a Mermaid state diagram."""

from collections.abc import Iterable, Mapping
from typing import Any

from pgweir.lifecycles.results import Edge


def mermaid(definition: Mapping[str, Any], edges: Iterable[Edge]) -> str:
    """The diagram's source, without a code fence. States get numbered ids, and names as labels."""
    ids = {state: f"s{number}" for number, state in enumerate(sorted(definition["states"]))}
    lines = [f'state "{_label(state)}" as {ids[state]}' for state in ids]
    lines.append(f"[*] --> {ids[definition['initial']]}")
    lines += [f"{ids[e.from_state]} --> {ids[e.to_state]}: {_label(e.transition)}" for e in edges]
    lines += [f"{ids[s]} --> [*]" for s in ids if definition["states"][s].get("terminal")]
    return "\n    ".join(["stateDiagram-v2", *lines])


def _label(name: str) -> str:
    # Punctuation could be read as Mermaid or Markdown syntax, so it is written as an entity.
    # An underscore inside a name means nothing in either, and stays.
    last = len(name) - 1
    return "".join(
        char if char.isalnum() or (char == "_" and 0 < place < last) else f"#{ord(char)};"
        for place, char in enumerate(name)
    )
