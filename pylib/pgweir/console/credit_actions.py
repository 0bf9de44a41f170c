"""Adding and refunding credit. The entry gets the reason, and the actor in its metadata."""

from decimal import Decimal

from pgweir.console import words
from pgweir.console.customers import amount_in
from pgweir.console.questions import Question
from pgweir.console.visits import Visit
from pgweir.errors import InvalidArgument

_DEDUCTION = """
    select bucket, amount, created_at, -amount - (
      select coalesce(sum(amount), 0) from weir.credit_entries
      where owner = $1 and refers_to = cast($2 as bigint) and kind = 'refund') as refundable
    from weir.credit_entries where owner = $1 and entry_id = cast($2 as bigint)"""


def _reason(visit: Visit) -> str:
    if not (reason := visit.text("reason").strip()):
        raise InvalidArgument("give a reason, which goes on the statement")
    return reason


def add(visit: Visit) -> Question:
    """Asks whether to add credit that never expires, and warns if the bucket was never used."""
    name = visit.text("bucket", "default")
    bucket, currency = visit.bucket(visit.required("owner"), name), visit.currency(name)
    amount = amount_in(visit, name)
    shown, whose = words.amount(amount, currency), f"bucket {name} of {bucket.owner}"
    is_used = name in visit.weir.credit_summary(bucket.owner).buckets
    warning = "" if is_used else f" Check the names: {bucket.owner!r} has never used that bucket."

    def work() -> str:
        added = bucket.add(amount, _reason(visit), metadata={"actor": visit.actor})
        return f"Added {shown} to {whose}. Its balance is {words.amount(added.balance, currency)}."

    return Question(
        f"Add {shown}",
        f"This adds {shown} to {whose}, whose balance is "
        f"{words.amount(bucket.balance(), currency)}. The credit does not expire.{warning}",
        ("owner", bucket.owner),
        visit.link("customer", owner=bucket.owner, bucket=name),
        work,
        is_final=True,
        amount=(f"{Decimal(amount):f}", currency),
    )


def refund(visit: Visit) -> Question:
    """Asks whether to refund an entry: the amount that was typed, or else all that is left."""
    owner, entry_id = visit.required("owner"), visit.number("entry_id")
    entry = next(iter(visit.rows(_DEDUCTION, owner, entry_id)), None)
    if not entry or entry["refundable"] <= 0:
        raise InvalidArgument(f"{owner!r} has no entry {entry_id} with anything left to refund")
    name, currency = entry["bucket"], visit.currency(entry["bucket"])
    bucket, left = visit.bucket(owner, name), visit.from_ledger(entry["refundable"], name)
    amount = amount_in(visit, name) if visit.text("amount") else left if currency else int(left)
    shown, when = words.amount(amount, currency), words.time(entry["created_at"], visit.zone)
    taken = words.amount(visit.from_ledger(-entry["amount"], name), currency)

    def work() -> str:
        made = bucket.refund(entry_id, amount, _reason(visit), metadata={"actor": visit.actor})
        balance = words.amount(made.balance, currency)
        return f"Refunded {shown} of entry {entry_id} to {owner}. Its balance is {balance}."

    return Question(
        f"Refund {shown}",
        f"Entry {entry_id} took {taken} from {owner} at {when}, and {words.amount(left, currency)} "
        "of that can be refunded. Refunded credit keeps its expiry, so what has expired since does "
        "not come back.",
        ("owner", owner),
        visit.link("customer", owner=owner, bucket=name),
        work,
        is_final=True,
        amount=(f"{Decimal(amount):f}", currency),
    )
