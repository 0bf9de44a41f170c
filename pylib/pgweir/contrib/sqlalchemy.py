"""pgweir in Alembic migrations."""

import re

from sqlalchemy import TextClause, text

from pgweir.schema import install_sql


def install() -> TextClause:
    """For `op.execute(...)`: installs or upgrades pgweir, and does nothing if it is up to date."""
    return text(re.sub(r"(?<![:\w\\]):(?=\w+\b(?!:))", r"\\:", install_sql()))
