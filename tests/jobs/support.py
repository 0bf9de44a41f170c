from pathlib import Path

from psycopg.types.json import Jsonb

RATE = {"limit_key": "r", "waits_for": {"rate": "r", "max_hits": 2, "per": "1 minute"}}


def claim(db, count=10, **options):
    return db.call_rows("claim_jobs", "w", count, **options)


def finish(db, jobs, outcome, **more):
    outcomes = [{"job_id": j.job_id, "claim": j.claim, "outcome": outcome, **more} for j in jobs]
    return [row[0] for row in db.call_rows("finish_jobs", Jsonb(outcomes))]


def job(db, job_id=1):
    return db.row("select * from weir.jobs where job_id = %s", job_id)


def enqueue(db, name, arguments, **options):
    db.call_rows("enqueue_jobs", Jsonb([{"job": name, "args": a, **options} for a in arguments]))


def statuses(db):
    return dict(db.rows("select status, count(*) from weir.jobs group by status"))


def finished(db):
    return not statuses(db).keys() & {"pending", "running"}


def settled(db):
    """Whether every job has ended or waits for later, so that no count is about to change."""
    return not db.rows("select from weir_private.jobs where phase in ('ready', 'running') limit 1")


def is_sleeping(db):
    """Whether a query in this database is still in pg_sleep."""
    return db.value("""select count(*) > 0 from pg_stat_activity
                       where wait_event = 'PgSleep' and datname = current_database()""")


def pids(db):
    return db.column("select pid from runs order by id")


def is_alive(pid):
    status = Path(f"/proc/{pid}/status")
    try:
        return "State:\tZ" not in status.read_text()
    except OSError:
        return False
