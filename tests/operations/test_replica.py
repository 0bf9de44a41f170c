"""A standby refuses more than a read-only transaction does, such as a transaction id."""

from pgweir.cluster import Cluster
from pgweir.schema import migrate
from tests.listings import TABLE, Listings, quota
from tests.operations.test_levels import FIRST_ALLOWED
from tests.support import Db

RULES = {
    "active": quota(5, "user_id") | {"ttl": "1 day", "expires_via": "expire"},
    "close": {
        "costs": {"amount": 1, "owner": "u"},
        "rate_limits": [{"max_hits": 1, "per": "1 day", "scope": "subject"}],
    },
}


def fill(db):
    db.run(TABLE)
    listings = Listings(db)
    listings.add(2, status="active")  # never adopted
    listings.define(**RULES)
    listings.add(1)
    listings.apply(1, "publish")
    db.call("configure_money", "default", "USD", 2)
    db.call("add_credits", "u", 100, expires_at="2999-01-01Z")
    db.call("hold_credits", "u", 1)


def read_everything(db):
    views = """select oid::regclass::text from pg_class
               where relnamespace = 'weir'::regnamespace and relkind = 'v'"""
    answers = {
        name: db.call_rows(name, *arguments) for name, arguments in FIRST_ALLOWED["read"].items()
    }
    answers["check_rate_limit"] = answers["check_rate_limit"][0].ok  # the rest holds the time
    answers["read_clock"] = len(answers["read_clock"])
    answers["not adopted"] = db.call_rows("list_transitions", "listing", "2")
    return answers | {view: db.rows(f"select * from {view}") for view in db.column(views)}


def test_a_standby_gives_every_read_the_primarys_answer():
    with Cluster() as cluster:
        migrate(cluster.dsn())
        with Db.open(cluster.dsn()) as primary:
            fill(primary)
            expected = read_everything(primary)
            primary.run("checkpoint")
        cluster.stop()
        (cluster.data / "standby.signal").touch()
        cluster.start()
        with Db.open(cluster.dsn()) as standby:
            assert standby.value("select pg_is_in_recovery()")
            assert read_everything(standby) == expected
