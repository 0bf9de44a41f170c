from psycopg.types.json import Jsonb


def enqueue(db, name, arguments, **options):
    db.call_rows("enqueue_jobs", Jsonb([{"job": name, "args": a, **options} for a in arguments]))


def statuses(db):
    return dict(db.rows("select status, count(*) from weir.jobs group by status"))


def finished(db):
    return not statuses(db).keys() & {"pending", "running"}
