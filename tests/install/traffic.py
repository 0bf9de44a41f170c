"""Calls of every kind, from several threads, until standard input closes. Prints what came of them.

It follows the docs of format 1, and is run with the package of that release.
"""

import json
import sys
import threading
from collections import Counter

import pgweir

weir, stop = pgweir.Weir(), threading.Event()


def hold(n):
    with weir.credits("u").hold(5) as held:
        held.used = 1


def move(n):
    listing = weir.lifecycle("listing").subject(n)
    listing.apply("close" if listing.status().state == "active" else "reopen", actor="ann")


CALLS = {
    "deduct": lambda n: weir.credits("u").deduct(1),
    "hold": hold,
    "transfer": lambda n: weir.credits("u").transfer("v", 1),
    "hit": lambda n: weir.rate_limit("k", 10**9, "1 day").spend(),
    "enqueue": lambda n: weir.enqueue("a"),
    "move": move,
}


def keep_calling(n, name, done, errors):
    while not stop.is_set():
        try:
            CALLS[name](n)
            done[name] += 1
        except Exception as error:
            errors.append(f"{name}: {error!r}")


if __name__ == "__main__":
    done, errors = Counter(), []
    threads = [
        threading.Thread(target=keep_calling, args=(n, name, done, errors))
        for n, name in enumerate(CALLS)
    ]
    for thread in threads:
        thread.start()
    sys.stdin.read()
    stop.set()
    for thread in threads:
        thread.join()
    print(json.dumps({"done": done, "errors": errors, "package": pgweir.__file__}))
