"""Prints a constraints file that pins each dependency to the minimum in pyproject.toml."""

import re
import tomllib
from pathlib import Path

PYPROJECT = Path(__file__).parent.parent / "pyproject.toml"
NOT_FOR_USERS = {"bench", "dev"}


def requirements() -> list[str]:
    """The dependencies, and those of every extra that is meant for users."""
    project = tomllib.loads(PYPROJECT.read_text())["project"]
    found = list(project["dependencies"])
    for extra, needed in project["optional-dependencies"].items():
        if extra not in NOT_FOR_USERS:
            found += needed
    return [requirement for requirement in found if not requirement.startswith("pgweir[")]


def pinned(requirement: str) -> str:
    """`name[extra]>=1.2,<2` becomes `name==1.2`."""
    match = re.match(r"([\w.-]+)(?:\[.*\])?>=([\w.]+)", requirement)
    if not match:
        raise SystemExit(f"{requirement} needs a minimum in pyproject.toml, written as name>=1.2")
    return f"{match[1]}=={match[2]}"


if __name__ == "__main__":
    print(*map(pinned, requirements()), sep="\n")
