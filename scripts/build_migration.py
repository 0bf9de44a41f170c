"""Writes the first migration from sql/, by following its psql include lines."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
INSTALL = ROOT / "sql" / "install.sql"
MIGRATION = ROOT / "migrations" / "pgweir_0001_install.sql"
HEADER = "-- Installs pgweir. Made from sql/ by `make generated`; do not edit.\n\n"


def expand(script: Path) -> str:
    return re.sub(
        r"^\\ir (\S+)$",
        lambda include: expand(script.parent / include[1]),
        script.read_text(encoding="utf-8"),
        flags=re.MULTILINE,
    )


def migration_text() -> str:
    return HEADER + expand(INSTALL)


if __name__ == "__main__":
    MIGRATION.write_text(migration_text(), encoding="utf-8")
