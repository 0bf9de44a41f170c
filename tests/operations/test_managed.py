"""A managed service: no superuser, an installing role that cannot log in, and rotated logins."""

import secrets
from types import SimpleNamespace

import pytest
from psycopg.conninfo import make_conninfo

from pgweir.schema import migrate
from tests.listings import TABLE, Listings, problems, quota
from tests.support import Db


@pytest.fixture
def service(empty_dsn):
    owner, app = (f"{name}_{secrets.token_hex(4)}" for name in ("owner", "app"))
    with Db.open(empty_dsn) as admin:
        admin.run(f"""create role {owner}; create role {app};
                      grant create on database {admin.info.dbname} to {owner};
                      grant create on schema public to {owner}""")

        def login(role):
            name = f"login_{secrets.token_hex(4)}"
            admin.run(f"create role {name} login in role {role}")
            return Db.open(empty_dsn, user=name)

        with login(owner) as first:
            migrate(make_conninfo(empty_dsn, user=first.info.user, options=f"-c role={owner}"))
            first.run(f"set role {owner}; {TABLE}; grant all on listings to {app}")
        yield SimpleNamespace(admin=admin, owner=owner, app=app, login=login)


def test_a_login_leaves_nothing_of_its_own_behind(service):
    with service.login(service.owner) as deploy, service.login(service.app) as web:
        Listings(deploy).define(active=quota(1, "user_id"))
        migrate(deploy.info.dsn)
        deploy.call("grant_access", service.app, "use"), deploy.call("reset_access")
        deploy.call("configure", max_reason_length=50), deploy.call("skip_used_ids")
        job = web.call("enqueue_job", "mail", {"to": "ann"}, dedupe_key="k")
        token = web.call("acquire_lease", "k", "1 hour").token
        logins = f"{deploy.info.user}, {web.info.user}"
    service.admin.run(f"drop role {logins}")

    with service.login(service.app) as web:
        listings = Listings(web)
        listings.add(1, 2)
        assert [listings.attempt(key, "publish") for key in (1, 2)] == [[], ["quota_exceeded"]]
        assert web.call("enqueue_job", "mail", dedupe_key="k").job_id == job.job_id
        assert web.value("select args from weir.jobs") == {"to": "ann"}
        assert web.call("release_lease", "k", token)
        assert problems(web) == []


@pytest.mark.parametrize(
    "thing",
    [
        "function weir.add_credits",
        "table weir_private.breakers",
        "view weir.queues",
        "type weir.lease_result",
        "type weir_private.job_phase",
        "sequence weir_private.history_ids",
        "schema weir_caller",
    ],
)
def test_an_object_of_another_role_is_found(db, login, thing):
    stray = login(None).info.user
    db.run(f"alter {thing} owner to {stray}")
    (problem,) = problems(db)
    assert stray in problem and "pgweir migrate" in problem


def test_a_table_that_the_installing_role_can_no_longer_read_is_found(service):
    with service.login(service.owner) as deploy:
        Listings(deploy).define()
        service.admin.run("alter table listings owner to current_user")
        (problem,) = problems(deploy)
    assert "may not select from" in problem
