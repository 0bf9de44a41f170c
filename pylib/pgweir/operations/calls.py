"""The methods of a client that belong to no one subject."""

from dataclasses import dataclass
from typing import Literal

from pgweir.calls.call import Call, many, nothing, one, repeatable, scalar
from pgweir.calls.group import CallGroup, E, operation
from pgweir.calls.values import Duration

AccessLevel = Literal["monitor", "read", "use", "manage"]
"""What a database role may do. Each level includes the one before."""


@dataclass(frozen=True, slots=True)
class Settings:
    """The database's settings, which every client shares."""

    max_reason_length: int
    """The most characters that a reason may have."""
    rate_key_prefix: str
    """The first part of the rate limit keys that transitions use."""
    keep_finished_jobs: str
    """How long the sweep leaves completed and skipped jobs, as interval text."""


@dataclass(frozen=True, slots=True)
class HealthFinding:
    """One thing that `check_health` found."""

    topic: str
    """What it is about, such as "sweep", "queue", "triggers" or "grants"."""
    severity: Literal["problem", "warning"]
    """A problem makes `pgweir doctor` fail, and a warning does not."""
    message: str
    """What is wrong, for people."""


class OperationCalls(CallGroup[E]):
    """The methods of a client for settings, access and upkeep."""

    @operation
    def schema_version(self) -> Call[int]:
        """The format of the schema that is installed in the database."""
        return repeatable("schema_version", scalar)

    @operation
    def configure(
        self,
        *,
        max_reason_length: int | None = None,
        rate_key_prefix: str | None = None,
        keep_finished_jobs: Duration | None = None,
    ) -> Call[Settings]:
        """Changes the settings that are given, and returns them all. For the installing role."""
        return repeatable(
            "configure",
            one(Settings),
            max_reason_length=max_reason_length,
            rate_key_prefix=rate_key_prefix,
            keep_finished_jobs=keep_finished_jobs,
        )

    @operation
    def sweep_step(self) -> Call[bool]:
        """Runs one due schedule, or one batch of upkeep. Returns false if nothing was due."""
        return repeatable("sweep_step", scalar)

    @operation
    def check_health(self, patience: Duration | None = None) -> Call[list[HealthFinding]]:
        """What `pgweir doctor` reports. The list is empty if all is well.

        Work counts as stalled once it is `patience` overdue, by default five minutes.
        """
        return repeatable("check_health", many(HealthFinding), patience=patience)

    @operation
    def grant_access(self, role: str, level: AccessLevel) -> Call[None]:
        """Sets what a database role may do. For the installing role only.

        "monitor" allows the gauges. "read" adds the other views, and checks. "use" adds deductions,
        holds, user transitions, limits and enqueuing. "manage" adds making credit, system calls,
        the worker and the sweep.
        """
        return repeatable("grant_access", nothing, role, level)

    @operation
    def revoke_access(self, role: str) -> Call[None]:
        """Takes away the level that `grant_access` gave a role. For the installing role only."""
        return repeatable("revoke_access", nothing, role)
