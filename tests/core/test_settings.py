from datetime import UTC, datetime

from pgweir import Settings
from pgweir.schema import latest_version
from tests.support import raises


def test_what_is_left_out_stays(weir):
    weir.configure(max_reason_length=20)
    assert weir.configure(rate_key_prefix="app") == Settings(20, "app", "1 day")


def test_bad_settings_are_refused(db):
    with raises("22023", "invalid_setting"):
        db.call("configure", 0)
    with raises("22023", "name_too_long"):
        db.call("configure", rate_key_prefix="x" * 65)


def test_a_day_lasts_24_hours_in_any_time_zone(db, weir_clock):
    weir_clock.set(datetime(2026, 3, 28, 11, 0, 0, 1, UTC))
    db.run("set timezone = 'Europe/Berlin'")
    later = db.value("select weir_private.add_utc(weir_private.now(), '1 day')")
    assert later == weir_clock.advance("1 day") == datetime(2026, 3, 29, 11, 0, 0, 1, UTC)


def test_a_level_can_be_raised_lowered_and_revoked(db, login):
    app = login("manage")
    db.call("grant_access", app.info.user, "read")
    assert db.rows("select * from weir.access_levels") == [(app.info.user, "read")]
    assert app.call("schema_version") == latest_version()
    with raises("42501"):
        app.call("configure", 5)
    db.call("revoke_access", app.info.user)
    assert db.rows("select * from weir_private.granted") == []


def test_a_role_that_reads_all_data_gets_no_level(db, login):
    role = login(None).info.user
    db.run(f"grant pg_read_all_data to {role}")
    with raises("22023", "unsafe_role"):
        db.call("grant_access", role, "use")
