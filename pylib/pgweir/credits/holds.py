"""A hold as a context manager, which bills what was used however the block ends."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any, Generic, Self

from pgweir.credits.results import CreditResult, HoldResult, InsufficientCredits
from pgweir.db.call import Call
from pgweir.db.executor import AsyncExecutor, Executor, despite_cancellation
from pgweir.db.group import E
from pgweir.db.values import whole
from pgweir.errors import InvalidArgument

if TYPE_CHECKING:
    from pgweir.credits.bucket import Credits


class Hold(Generic[E]):
    """Add to `used` as the work goes on. To settle it elsewhere, pass `hold_id` there."""

    def __init__(
        self, credits: "Credits[E]", placed: HoldResult, allow_overdraft: bool | None
    ) -> None:
        self._credits = (
            credits if allow_overdraft is None else credits.allow_overdraft(allow_overdraft)
        )
        self.hold_id = placed.hold_id
        self.amount = -placed.requested
        self.expires_at = placed.expires_at
        self.replayed = placed.replayed
        self.captured: CreditResult[int] | None = None
        """The result of the capture, once the block has ended."""
        self._used = 0

    @property
    def used(self) -> int:
        return self._used

    @used.setter
    def used(self, amount: int) -> None:
        # Checked here, so that a bad value cannot keep the good ones before it from being billed.
        if whole("used", amount) < 0:
            raise InvalidArgument("used must not be negative")
        self._used = amount

    def __enter__(self) -> Self:
        return self

    def __exit__(self: "Hold[Executor]", *exception: object) -> None:
        try:
            self.captured = self._credits.capture(self.hold_id, self._used)
        except InsufficientCredits:
            self.captured = self._credits.capture(self.hold_id, min(self._used, self.amount))
            raise

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self: "Hold[AsyncExecutor]", *exception: object) -> None:
        await despite_cancellation(self._settle())

    async def _settle(self: "Hold[AsyncExecutor]") -> None:
        try:
            self.captured = await self._credits.capture(self.hold_id, self._used)
        except InsufficientCredits:
            self.captured = await self._credits.capture(self.hold_id, min(self._used, self.amount))
            raise


class PendingHold:
    """Await it for the hold, or enter it with `async with`."""

    def __init__(self, executor: AsyncExecutor, placing: Call[Hold[AsyncExecutor]]) -> None:
        self._executor, self._placing = executor, placing

    def __await__(self) -> Generator[Any, None, Hold[AsyncExecutor]]:
        return self._executor.run(self._placing).__await__()

    async def __aenter__(self) -> Hold[AsyncExecutor]:
        self._hold = await self
        return self._hold

    async def __aexit__(self, *exception: object) -> None:
        await self._hold.__aexit__(*exception)
