"""Format 1 neither followed a ttl column nor flagged an override."""

from datetime import timedelta

import pytest

from pgweir.schema import migrate
from pgweir.testing import Clock
from tests.listings import TABLE, Listings

DAY = timedelta(days=1)


@pytest.mark.parametrize("old_format", [1])
@pytest.mark.parametrize("history", ["kept", "pruned"])
def test_overrides_stay_and_edited_columns_are_followed(old_dsn, old_db, history):
    old_db.run(TABLE)
    listings = Listings(old_db)
    with Clock(old_dsn) as clock:
        start = clock.now()
        listings.add(0, status="active", deadline=start + DAY)
        listings.define(active={"ttl": {"column": "deadline"}, "expires_via": "expire"})
        listings.add(1, 2, 3, 4, 5, status="active", deadline=start + DAY)
        listings.call("set_expiry", 1, start + 5 * DAY)
        listings.call("set_expiry", 2, None)
        listings.call("set_expiry", 3, start + 6 * DAY)
        listings.apply(3, "close", "reopen")
        old_db.run("update listings set deadline = %s where id in (3, 4)", start + 9 * DAY)
        old_db.run("update listings set deadline = null where id = 5")
        listings.apply(1, "close")
        clock.set(start + 2 * DAY)
        if history == "pruned":
            listings.undo(1)
            old_db.call("prune_history", DAY)

        migrate(old_dsn)
        if history == "kept":
            listings.undo(1)
        listings.sweep()
        assert listings.states() == ["expired"] + ["active"] * 5
        expiries = [listings.status(key).expires_at for key in range(1, 6)]
        assert [at and (at - start).days for at in expiries] == [5, None, 9, 9, None]
        old_db.run("update listings set deadline = %s", start + 3 * DAY)
        expiries = [listings.status(key).expires_at for key in range(1, 6)]
        assert [at and (at - start).days for at in expiries] == [5, None, 3, 3, 3]
