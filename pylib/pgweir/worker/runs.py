"""The supervisor's record of a claimed job: what must be renewed, and by when it must end."""

from dataclasses import dataclass, field

from pgweir.middleware.timeout import timed_out
from pgweir.worker.outcomes import Claim, Outcome
from pgweir.worker.settings import SAFE_SHARE_OF_TTL

KILL_GRACE_SECONDS = 1.0
"""How long after its timeout or cancellation a job may take to stop by itself."""
RELEASED: Outcome = {"outcome": "released"}
CANCELLED: Outcome = {"outcome": "cancelled"}


@dataclass(eq=False, slots=True)
class JobLease:
    """A lease that a job holds, and that the supervisor renews for it."""

    key: str
    token: int
    ttl: float
    since: float
    lost_at: float | None = None


@dataclass(eq=False, slots=True)
class Run:
    """One claim on one job, from the claim until its outcome is reported."""

    claim: Claim
    ttl: float
    since: float
    """When the last request that claimed or renewed it was sent, by the monotonic clock."""
    lost: bool = False
    cancelled_at: float | None = None
    """When its child was told to stop it."""
    leases: dict[int, JobLease] = field(default_factory=dict)
    timeouts: dict[int, tuple[float, float]] = field(default_factory=dict)
    """The length in seconds and the start of each timeout that is running."""

    @property
    def job_id(self) -> int:
        return int(self.claim["job_id"])

    @property
    def fence(self) -> dict[str, int]:
        """What names this claim to the queue, which ignores it once the job is claimed again."""
        return {"job_id": self.claim["job_id"], "claim": self.claim["claim"]}

    def is_slipping(self, now: float) -> bool:
        """Whether its claim or a lease is gone, or could lapse before the next look."""
        held: list[Run | JobLease] = [self, *self.leases.values()]
        return self.lost or any(now > item.since + item.ttl * SAFE_SHARE_OF_TTL for item in held)

    def fault(self, now: float) -> Outcome | None:
        """The outcome that it must be killed with, if any."""
        if self.cancelled_at and now > self.cancelled_at + KILL_GRACE_SECONDS:
            return CANCELLED
        for seconds, since in self.timeouts.values():
            if now > since + seconds + KILL_GRACE_SECONDS:
                error = timed_out(self.claim["job"], seconds)
                return failed(f"JobTimeout: {error}, and was killed")
        for lease in self.leases.values():
            # Renewal also fails for a lease that the job has just released. The short wait lets
            # the child's word of that arrive, so that such a job is not killed.
            if lease.lost_at and now > lease.lost_at + 0.1:
                return failed(f"LeaseLost: the lease on {lease.key!r} was lost; the job was killed")
        return None


def failed(error: str) -> Outcome:
    """The outcome of an attempt that failed, when there is only a message and no traceback."""
    return {"outcome": "failed", "error": error}
