"""One client process. It writes a line to the journal for each operation that has an answer.

Every write carries a key of its own, which the audit then looks for in the tables.
"""

import os
import random
import sys
import time
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import count

import psycopg

import pgweir
from pgweir import Change, Transaction, Weir
from pgweir.db import driver
from pgweir.db.executor import Executor
from pgweir.db.options import ISOLATION_LEVELS

USERS, LISTINGS, RATE_KEYS, HITS_PER_KEY = 8, 80, 20, 100


def operate(key: str, tx: Transaction[Executor]) -> str:
    """Returns the kind of row that now bears the key. A retry makes the same choices."""
    dice = random.Random(key)
    one, other = (f"user:{user}" for user in dice.sample(range(USERS), 2))
    credits, amount = tx.credits(one), dice.randint(1, 20)
    listing = tx.lifecycle("listing").subject(dice.randrange(LISTINGS))
    match dice.randrange(13):
        case 0 | 1:
            expiry = dice.choice([None, datetime.now(UTC) + timedelta(seconds=20)])
            credits.add(amount, key, expires_at=expiry, idempotency_key=key)
        case 2:
            credits.deduct(amount, key)
        case 3:
            credits.refund(credits.deduct(amount).entry_id, 1, key)
        case 4:
            credits.capture(credits.hold(amount, description=key).hold_id, dice.randint(1, 20))
        case 5:
            credits.transfer(other, amount, metadata={"key": key})
            return "transfer"
        case 6:
            tx.modify_credits_batch([Change(one, -amount, key), Change(other, 1)], atomic=True)
        case 7 | 8 | 9:
            if move := dice.choice(["publish", "publish", "close", None]):
                listing.apply(move, reason=key)
            else:
                listing.rollback(reason=key)
            return "history"
        case 10 if dice.random() < 0.02:
            tx.enqueue("spawn", {"key": key, "cancelled": dice.random() < 0.5})
            return "job"
        case 10:
            tx.enqueue("exclusive", {"key": key, "lane": dice.randrange(4)})
            return "job"
        case 11:
            tx.rate_limit(f"rate:{dice.randrange(RATE_KEYS)}", HITS_PER_KEY, "1 day").spend()
            return "hit"
        case _:
            insert = "insert into listings values (%s, %s, 'featured')"
            tx.connection.execute(insert, [row := dice.getrandbits(60), dice.randrange(USERS)])
            return f"row:{row}"
    return "entry"


def main(name: str, journal_path: str) -> None:
    journal, parent = os.open(journal_path, os.O_WRONLY | os.O_APPEND), os.getppid()
    weir = Weir(pool_size=1)
    for number in count():
        if os.getppid() != parent:
            return
        key = f"{name}-{number}"
        try:
            kind = weir.run(partial(operate, key), isolation=ISOLATION_LEVELS[number % 3])
        except pgweir.Refused:
            kind = "refused"
        except (pgweir.Unavailable, pgweir.OutcomeUnknown, pgweir.LockTimeout):
            time.sleep(0.1)
            continue
        except psycopg.Error as error:
            if not pgweir.is_conflict(error) and not isinstance(
                driver.translated(error), pgweir.QuotaExceeded
            ):
                raise
            kind = "refused"
        os.write(journal, f"{kind}\t{key}\n".encode())


if __name__ == "__main__":
    main(*sys.argv[1:])
