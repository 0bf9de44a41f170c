"""Settings, access and upkeep."""

from pgweir.operations.calls import OperationCalls as OperationCalls
from pgweir.operations.calls import Settings

__all__ = ["Settings"]
