"""The private names of SQLAlchemy that pgweir uses."""

from sqlalchemy import Connection, Engine
from sqlalchemy.orm import Session


def is_flushing(session: Session) -> bool:
    """Whether the Session is in the middle of a flush, as it is during a flush event."""
    return session._flushing


def binds_of(session: Session) -> list[Engine | Connection]:
    """What the Session was given in `binds`, which is public from SQLAlchemy 2.1."""
    attributes = vars(session)
    return list(attributes["binds" if "binds" in attributes else "_Session__binds"].values())
