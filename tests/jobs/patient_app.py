"""The jobs of app.py, under a supervisor that leaves them ample time to stop by themselves."""

from app import jobs

from pgweir.worker import runs

__all__ = ["jobs"]

runs.KILL_GRACE_SECONDS = 600
