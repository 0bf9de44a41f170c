"""The keys and limits that the clients and the audit share with the SQL scripts."""

from datetime import datetime, timedelta
from random import Random

USERS, LISTINGS, PLANS = 16, 128, 16
QUOTA = 5
"""Of active listings, and of featured ones, for each user."""
SLOTS = 3
"""Of each `streams:` lease."""
HITS_PER_SECOND = 5
"""Of each `tight:` rate limit."""
COUNTED = 10**9, "1 day"
"""The terms of a rate limit that forgets no hit during a run."""
ORDERS, TIERS = 16, 3

SITES = "relayed", "pooled"
SITE_RAISED = 599
"""The status of a response to a request that raised."""
SECONDS_A_TOKEN = 0.05
VIEWERS = [f"viewer:{number}" for number in range(4)]
"""They pay for streams. All but the rich one are on a plan, and run out."""
RICH_VIEWER = VIEWERS[0]

SHORT_LOCK_TIMEOUT, SHORT_TIMEOUT, STREAM_TTL = (timedelta(seconds=s) for s in (1, 2, 3))
STALL_SECONDS = 3.5
"""Of a lock or a silence. It outlasts those three, and the three seconds of a settlement."""


def amount(dice: Random) -> int:
    return dice.randint(1, 20)


def top_up(dice: Random) -> tuple[str, int]:
    """A user and an amount. The first users get less than they try to spend."""
    number = dice.randrange(USERS)
    return f"user:{number}", amount(dice) * (1 + number // 2)


def user(dice: Random) -> str:
    return f"user:{dice.randrange(USERS)}"


def two_users(dice: Random) -> list[str]:
    return [f"user:{number}" for number in dice.sample(range(USERS), 2)]


def hot_owner(dice: Random) -> str:
    """One of two owners that never run out."""
    return f"hot:{dice.randrange(2)}"


def org(dice: Random) -> str:
    return f"org:{dice.randrange(PLANS)}"


def customer(dice: Random) -> str:
    """One whose plan changes by webhook, and whom late usage may leave in debt."""
    return f"customer:{dice.randrange(8)}"


def plan_of(event: datetime) -> str:
    """It follows from the time, so the audit knows it even for an event that got no answer."""
    return f"tier_{event.microsecond % TIERS}"


def spender(dice: Random) -> list[str]:
    return [f"team:{dice.randrange(2)}", f"key:{dice.randrange(2)}"]


def counted_rate(dice: Random) -> str:
    return f"counted:{dice.randrange(2)}"


def streams(dice: Random) -> str:
    return f"streams:{dice.randrange(4)}"
