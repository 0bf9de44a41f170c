"""Everything through PgBouncer in transaction mode, with fewer servers than clients."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from pgweir import Refused, Weir
from pgweir.cluster import server_account
from tests.jobs.support import enqueue, statuses
from tests.listings import quota
from tests.support import Db, needs_program, wait_until


@pytest.fixture
def pooled_dsn(weir_cluster, db):
    folder, name = weir_cluster.folder, db.info.dbname
    (config := folder / f"{name}.ini").write_text(f"""
[databases]
{name} = host={folder} port={weir_cluster.port} user=postgres
[pgbouncer]
unix_socket_dir = {folder}
listen_port = 6432
auth_type = any
pool_mode = transaction
default_pool_size = 6
server_round_robin = 1
""")
    config.chmod(0o644)
    command = [needs_program("pgbouncer"), "--quiet", config]
    with subprocess.Popen(command, cwd=folder, **server_account()) as bouncer:
        try:
            wait_until((folder / ".s.PGSQL.6432").exists)
            yield f"host={folder} port=6432 user=postgres dbname={name}"
        finally:
            bouncer.terminate()


def test_credits_lifecycles_and_limits(pooled_dsn, listings):
    def admitted(attempt):
        def once(key):
            with suppress(Refused):
                return attempt(key)
            return None

        with ThreadPoolExecutor(5) as threads:
            return sum(result is not None for result in threads.map(once, range(30)))

    rate = {"rate_limits": [{"max_hits": 99, "per": "1 hour", "scope": "actor"}]}
    listings.define(active=quota(5, "user_id"), publish=rate)
    listings.add(*range(30))
    with Weir(pooled_dsn, prepare=False) as weir:
        weir.credits("u").add(100)
        assert admitted(lambda _: weir.credits("u").deduct(10)) == 10
        assert (
            admitted(lambda key: weir.lifecycle("listing").subject(key).apply("publish", actor="a"))
            == 5
        )
        assert admitted(lambda _: weir.rate_limit("k", 7, "1 hour", durable=False).spend()) == 7
        assert admitted(lambda _: weir.lease("k", "1 hour", 3).acquire()) == 3

    with Db.open(pooled_dsn, prepare_threshold=None) as next_client:
        settings = "select current_setting('lock_timeout') a, current_setting('synchronous_commit')"
        assert {next_client.row(settings) for _ in range(12)} == {("0", "on")}


def test_the_worker(pooled_dsn, db, worker):
    enqueue(db, "pooled", [{"n": n, "slots": 1} for n in range(20)])
    options = "--no-prepare", "--no-listen", "--until-empty", "--processes", 2
    assert worker(*options, dsn=pooled_dsn).wait(60) == 0
    assert statuses(db) == {"completed": 20}
