"""The peak memory of a server's backend, where Linux shows it."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psycopg

from bench.harness import Bench

PEAK = "peak private RSS in MiB"


def _private_mib(pid: int) -> float:
    """The whole RSS would also count each shared buffer that was touched. 0 if it is not shown."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return 0
    found = re.match(r"Name:\s+post.*^RssAnon:\s+(\d+)", status, re.DOTALL | re.MULTILINE)
    return round(int(found[1]) / 1024, 1) if found else 0


@contextmanager
def noting_peak(bench: Bench, db: psycopg.Connection[Any]) -> Iterator[None]:
    """Samples the connection's backend every 10 ms, if it is on this machine, into the notes."""
    pid, is_local, done = db.info.backend_pid, db.info.host.startswith("/"), threading.Event()

    def sample() -> None:
        while is_local and (size := _private_mib(pid)):
            bench.notes[PEAK] = max(size, bench.notes.get(PEAK, 0))
            if done.wait(0.01):
                return

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield
    finally:
        done.set()
        sampler.join()
