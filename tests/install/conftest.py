import secrets

import pytest
from psycopg.conninfo import conninfo_to_dict

from tests.support import Db


@pytest.fixture
def old_db(old_dsn):
    with Db.open(old_dsn) as db:
        yield db


@pytest.fixture
def new_login(weir_cluster, old_dsn):
    """Makes a role with these options, and returns its DSN for the old database."""

    def create(options=""):
        role = f"role_{secrets.token_hex(4)}"
        with Db.open(weir_cluster.dsn()) as server:
            server.run(f"create role {role} login {options}")
        return weir_cluster.dsn(conninfo_to_dict(old_dsn)["dbname"], role)

    return create


def role_of(dsn):
    return conninfo_to_dict(dsn)["user"]
