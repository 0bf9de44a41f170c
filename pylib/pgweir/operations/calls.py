"""The methods of a client that belong to no one subject."""

from dataclasses import dataclass
from typing import Literal

from pgweir.db.call import Call, many, nothing, one, repeatable, scalar
from pgweir.db.group import CallGroup, E, operation
from pgweir.db.values import Duration, duration


@dataclass(frozen=True, slots=True)
class Settings:
    max_reason_length: int
    rate_key_prefix: str
    keep_finished_jobs: str


@dataclass(frozen=True, slots=True)
class HealthFinding:
    topic: str
    severity: Literal["problem", "warning"]
    message: str


class OperationCalls(CallGroup[E]):
    @operation
    def schema_version(self) -> Call[int]:
        return repeatable("schema_version", scalar)

    @operation
    def configure(
        self,
        *,
        max_reason_length: int | None = None,
        rate_key_prefix: str | None = None,
        keep_finished_jobs: Duration | None = None,
    ) -> Call[Settings]:
        """Changes the settings that are given, and returns them all."""
        return repeatable(
            "configure",
            one(Settings),
            max_reason_length=max_reason_length,
            rate_key_prefix=rate_key_prefix,
            keep_finished_jobs=duration(keep_finished_jobs),
        )

    @operation
    def sweep_step(self) -> Call[bool]:
        """Runs one thing that is due. False if nothing was."""
        return repeatable("sweep_step", scalar)

    @operation
    def check_health(self, patience: Duration | None = None) -> Call[list[HealthFinding]]:
        return repeatable("check_health", many(HealthFinding), patience=duration(patience))

    @operation
    def grant_access(self, role: str, level: Literal["read", "use", "manage"]) -> Call[None]:
        return repeatable("grant_access", nothing, role, level)

    @operation
    def revoke_access(self, role: str) -> Call[None]:
        return repeatable("revoke_access", nothing, role)
