"""What the limit and job functions leave in their tables."""

import psycopg
import pytest

LIMITS = """'[{"key": "k", "max_hits": 99, "per": "1 day"}]'"""
HITS = "select hits from weir.rate_limits"
LEASES = "select count(*) from weir.leases"
NEW_JOBS = "select count(*) from weir.jobs where job = 'new'"
WRITES = {
    "spend_rate_limit('k', 99, '1 day')": HITS,
    "try_spend_rate_limit('k', 99, '1 day')": HITS,
    f"spend_rate_limits({LIMITS})": HITS,
    f"try_spend_rate_limits({LIMITS})": HITS,
    "acquire_lease('k', '1 day', 99)": LEASES,
    "try_acquire_lease('k', '1 day', 99)": LEASES,
    "enqueue_job('new')": NEW_JOBS,
    """enqueue_jobs('[{"job": "new"}]')""": NEW_JOBS,
    "claim_jobs('w')": "select count(*) from weir.jobs where status = 'running'",
}


def test_a_write_runs_once_though_its_columns_are_expanded(db):
    db.run("select weir.enqueue_job('old') from generate_series(1, 9)")
    for write, effects in WRITES.items():
        with db.transaction(force_rollback=True):
            db.row(f"select (weir.{write}).*")
            assert db.value(effects) == 1, write


def test_the_tables_refuse_impossible_rows(db):
    db.run("""select weir.spend_rate_limit('k', 9, '1 day'), weir.record_failure('k', '1 day'),
                     weir.enqueue_job('a')""")
    for change, constraint in [
        ("rate_buckets set hits = '{}'", "each_slice_has_an_end"),
        ("breakers set failures = -1", "failures_are_not_negative"),
        ("jobs set phase = 'running'", "only_running_jobs_are_claimed"),
        ("jobs set phase = 'buried'", "only_ended_jobs_are_finished"),
        ("jobs set attempts = -1", "attempts_are_not_negative"),
    ]:
        with pytest.raises(psycopg.errors.CheckViolation, match=constraint):
            db.run(f"update weir_private.{change}")
