"""Calls of every kind, from several threads, until standard input closes. Prints what came of them.

It is run with the package of the released format that is its argument, and follows that one's docs.
All that it names has the word "traffic" in it.
"""

import itertools
import json
import os
import sys
import threading
from collections import Counter

import psycopg

import pgweir

weir, stop, keys = pgweir.Weir(pool_size=30), threading.Event(), itertools.count(100)
credits, posts = weir.credits("traffic"), weir.lifecycle("traffic")


def hold(db):
    with credits.hold(5) as held:
        held.used = 1


def move(db):
    post = posts.subject(1)
    post.apply("close" if post.status().state == "open" else "reopen", actor="traffic")


def undo(db):
    posts.subject(2).apply("close")
    posts.subject(2).rollback()


def lease(db):
    slot = weir.lease("traffic", "1 minute")
    assert slot.release(slot.acquire().token)


def admit(db):
    rates = [weir.rate_limit("traffic:admit", 10**9, "1 day")]
    with weir.admit(
        weir.credits("traffic:plan"), 9, spender=["traffic"], rates=rates, leases={"traffic:s": 2}
    ) as ticket:
        ticket.used = 1


def move_many(db):
    posts.apply_many([3, 4], "close")
    posts.apply_many([3, 4], "reopen")


CALLS = {
    1: {
        "deduct": lambda db: credits.deduct(1),
        "hold": hold,
        "transfer": lambda db: credits.transfer("traffic:2", 1),
        "read": lambda db: credits.balance(),
        "hit": lambda db: weir.rate_limit("traffic", 10**9, "1 day").spend(),
        "lease": lease,
        "enqueue": lambda db: weir.enqueue("traffic", queue="traffic"),
        "move": move,
        "undo": undo,
        # Nothing retries these.
        "insert": lambda db: db.execute("insert into traffic values (%s, 'open')", [next(keys)]),
        "update": lambda db: db.execute("update traffic set author = -author where id = 5"),
    },
    2: {"admit": admit, "move many": move_many},
}


def keep_calling(name, call, done, errors):
    with psycopg.connect(os.environ["PGWEIR_DSN"], autocommit=True) as db:
        while not stop.wait(0.01):
            try:
                call(db)
                done[name] += 1
            except Exception as error:
                errors.append(f"{name}: {error!r}")


if __name__ == "__main__":
    done, errors = Counter(), []
    threads = [
        threading.Thread(target=keep_calling, args=(name, call, done, errors))
        for version, calls in CALLS.items()
        for name, call in calls.items()
        if version <= int(sys.argv[1])
    ]
    for thread in threads:
        thread.start()
    while sys.stdin.readline():  # a line asks for seven more calls of each kind
        goal = {name: count + 7 for name, count in done.items()}
        while not errors and (len(done) < len(threads) or any(done[n] < goal[n] for n in goal)):
            stop.wait(0.01)
        print(flush=True)
    stop.set()
    for thread in threads:
        thread.join()
    print(json.dumps({"done": done, "errors": errors, "package": pgweir.__file__}))
