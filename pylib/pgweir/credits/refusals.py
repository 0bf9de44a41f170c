"""What a refused credit call raises."""

from decimal import Decimal
from typing import Any

from pgweir.denials import Denial, denials_in
from pgweir.errors import Refused


class CreditRefused(Refused):
    """A change of credit was not made. Its class is that of the first of its `denials`.

    The end of a hold's block does take what it can; `details["unpaid"]` is then the rest.
    """

    owner: str
    """Whose credit it was."""
    bucket: str
    """The bucket that it was to come from."""
    requested: int | Decimal
    """The signed change that was asked for."""

    def __init__(self, message: str, details: dict[str, Any] | None = None) -> None:
        super().__init__(message, details)
        self.owner = self.details.get("owner", "")
        self.bucket = self.details.get("bucket", "")
        self.requested = self.details.get("requested", 0)

    @property
    def denials(self) -> list[Denial]:
        """Every reason: each budget that is in the way, outermost first, then a lack of credit."""
        return denials_in(self.details)


class InsufficientCredits(CreditRefused):
    """A change would have left its bucket below the minimum, and so was not made."""

    sqlstate = "WR001"
    code = "insufficient_credits"

    available: int | Decimal
    """What the bucket had, less open holds."""
    minimum_balance: int | Decimal
    """The minimum that the guard applied."""

    def __init__(self, message: str, details: dict[str, Any] | None = None) -> None:
        super().__init__(message, details)
        self.available = self.details.get("available", 0)
        self.minimum_balance = self.details.get("minimum_balance", 0)


class BudgetExceeded(CreditRefused):
    """A spend would have gone over a budget. The figures are the outermost such budget's."""

    sqlstate = "WR006"
    code = "budget_exceeded"

    spender: list[str]
    """The budget's path; empty if it is the whole owner's."""
    max: int | Decimal
    """What the budget allows in a period."""
    used: int | Decimal
    """What this period has spent."""
    held: int | Decimal
    """What open holds take of the budget."""

    def __init__(self, message: str, details: dict[str, Any] | None = None) -> None:
        super().__init__(message, details)
        self.spender = self.details.get("spender", [])
        self.max = self.details.get("max", 0)
        self.used = self.details.get("used", 0)
        self.held = self.details.get("held", 0)


def require_ok(row: dict[str, Any], owner: str, bucket: str) -> dict[str, Any]:
    """Turns the refusal that a try_ function returned into an exception."""
    if row["ok"]:
        return row
    place = f"change {row['position']}: " if "position" in row else ""
    details = {**row, "owner": owner, "bucket": bucket}
    denial = row["denials"][0]
    kind = BudgetExceeded if denial["code"] == BudgetExceeded.code else InsufficientCredits
    raise kind(place + denial["message"], denial | details)
