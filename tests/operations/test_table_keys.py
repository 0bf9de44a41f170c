from tests.support import raises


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
