"""Rates, leases and breakers."""

from dataclasses import replace

from pgweir.console import words
from pgweir.console.questions import Question
from pgweir.console.readers import Reader, Row
from pgweir.console.visits import PAGE_SIZE, Listing, Visit
from pgweir.errors import InvalidArgument

_KEYS = "weir.find_limit_keys($1, $2, cast($3 as boolean), $4, cast($5 as integer))"
_SOME_KEYS = """
    select key
    from unnest(weir.find_limit_keys(nullif($1, ''), null, false, $2, cast($3 as integer))) key"""
_LIMITS = """
    select *, weir.format_duration(per) as duration from weir.limits
    where key = any (array(select jsonb_array_elements_text(cast($1 as jsonb))))
    order by key, kind, per"""
_MOST_KEYS = 10_000
_OVERLAP = " A holder that is alive works on until it next renews, and a job is then killed."


def limits_of(reader: Reader, keys: list[str]) -> list[Row]:
    """The rows of `weir.limits` for these keys. A key may have several, by kind and window."""
    return reader.rows(_LIMITS, words.document(keys))


def keys_with(reader: Reader, part: str | None, after: str | None, most: int) -> list[str]:
    """Up to `most` keys of limits that contain `part`, from the one that follows `after`."""
    return list(reader.value(_KEYS, part, None, False, after, most))


def of_plan(reader: Reader, owner: str) -> list[Row]:
    """What an owner and its spenders are using of its plan's rates and slots, fullest first."""
    keys = page = reader.value(_KEYS, None, owner, False, None, _MOST_KEYS)
    while len(page) == _MOST_KEYS:
        page = reader.value(_KEYS, None, owner, False, page[-1], _MOST_KEYS)
        keys = keys + page
    found = limits_of(reader, keys)
    return sorted(found, key=lambda row: -row["used"] / (row["max"] or 1))


def refusing(visit: Visit) -> Listing:
    """The limits that refuse now. The listing is marked as cut if it reached 10,000 keys."""
    keys = visit.value(_KEYS, visit.text("key").strip() or None, None, True, None, _MOST_KEYS)
    rows = [row for row in limits_of(visit, keys) if row["is_refusing"]]
    return Listing(rows, is_cut=len(keys) == _MOST_KEYS)


def search(visit: Visit) -> Row:
    """The limits of a page of keys that contain what was typed, or only those that refuse now."""
    if visit.text("refusing"):
        return {"limits": refusing(visit)}
    part, after = visit.text("key").strip(), visit.text("after")
    # No index finds a part of a key, so at first it is sought only among the keys within reach.
    sought, most = ("", visit.reach) if part and visit.reach else (part, PAGE_SIZE + 1)
    page = visit.search(_SOME_KEYS, "strpos(key, $4) > 0", "key", sought, after, most, part)
    return {"limits": replace(page, rows=limits_of(visit, [row["key"] for row in page.rows]))}


def reset(visit: Visit) -> Question:
    """Asks whether to forget a rate's hits, a breaker's failures or a lease's holders."""
    kind, key = visit.required("kind"), visit.required("key")
    found = [row for row in limits_of(visit, [key]) if row["kind"] == kind]
    if not found:
        raise InvalidArgument(f"there is nothing to reset: {key!r} has no {kind} in use")
    noun, forget, caution = {
        "rate": ("hit", visit.weir.reset_rate_limit, ""),
        "breaker": ("failure", visit.weir.reset_breaker, ""),
        "lease": ("holder", visit.weir.break_lease, _OVERLAP),
    }[kind]
    counts = " and ".join(
        words.counted(row["used"], noun) + (f" in {row['duration']}" if row["per"] else "")
        for row in found
    )
    return Question(
        f"Reset this {kind}",
        f"This forgets the {counts} of {key}, so that it lets as much through again at once."
        + caution,
        (kind, key),
        visit.link("limits", key=key),
        lambda: f"Reset the {kind} {key}." if forget(key) else f"The {kind} {key} had no {noun}s.",
        is_final=True,
    )
