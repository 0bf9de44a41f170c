"""Reading a definition from a TOML or JSON file."""

import json
import tomllib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pgweir.errors import InvalidArgument

_MAX_BYTES = 1 << 20


def read_definition(path: str | Path, *, parse_float: Callable[[str], Any] = float) -> Any:
    """The document in a `.json` file, or in any other as TOML."""
    path = Path(path)
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError("it is larger than 1 MiB")
        if path.suffix.lower() == ".json":
            return json.loads(
                path.read_bytes(), object_pairs_hook=_without_repeats, parse_float=parse_float
            )
        return tomllib.loads(path.read_text(encoding="utf-8-sig"), parse_float=parse_float)
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"cannot read {path}: it is not UTF-8; save it as that") from error
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"cannot read {path}: {error}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    # JSON parsers keep the last of two equal keys, which could drop a limit.
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} appears twice in one object")
    return dict(pairs)
