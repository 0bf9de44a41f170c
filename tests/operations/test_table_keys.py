import pytest

from tests.support import collide, raises


def test_a_prefix_follows_its_table_and_is_given_to_no_other(db, login):
    db.run("create table wallets (); create table others ()")
    assert db.call("keep_table_key", "wallets", "shop.wallet") == "shop.wallet"
    db.run("alter table wallets rename to purses; create table wallets ()")
    assert db.call("keep_table_key", "purses", "shop.purse") == "shop.wallet"
    assert db.call("keep_table_key", "wallets", "shop.wallet") == "shop.wallet+"
    reader = login("use")
    assert [reader.call("table_key", name) for name in ("purses", "others")] == [
        "shop.wallet",
        None,
    ]
    with raises("42501"):
        reader.call("keep_table_key", "others", "shop.wallet", True)


@pytest.mark.parametrize("isolation", ["read committed", "repeatable read", "serializable"])
def test_two_tables_that_ask_at_once_get_different_prefixes(db, weir_dsn, isolation):
    db.run("create table wallets (); create table purses ()")
    assert collide(
        weir_dsn,
        lambda db: db.call("keep_table_key", "wallets", "shop.wallet"),
        lambda db: db.call("keep_table_key", "purses", "shop.wallet"),
        isolation,
    ) == ("shop.wallet", "shop.wallet+")
