import pytest


@pytest.fixture
def taken(db):
    """What is held and spent now: the owner's available credit, hits by key, and slots by key."""

    def look(owner="org"):
        return (
            db.call("credit_available", owner),
            dict(db.rows("select key, hits from weir.rate_limits")),
            dict(db.rows("select key, count(*) from weir.leases group by key")),
        )

    return look
