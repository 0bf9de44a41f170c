"""Jobs that fork, exit, grow and start programs."""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import time

from app import recorded, sql

from pgweir import Jobs, WithoutOverlapping

jobs = Jobs(pool_size=2)
job = jobs.job(max_attempts=1, timeout=30)
hoard = []


@job
def terminates_its_forks():
    for _ in range(10):
        process = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
        process.start()
        process.terminate()
        process.join()
        assert process.exitcode == -signal.SIGTERM
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map(abs, [-1, -2]) == [1, 2]


@jobs.job(max_attempts=1, middleware=[WithoutOverlapping("fork")])
def forks(how):
    if (pid := os.fork()) == 0:
        if how == "exit":
            sys.exit(7)
        if how == "raise":
            raise ValueError("only the fork fails")
        return
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status == {"exit": 7, "raise": 1, "return": 0}[how]
    assert sql("select count(*) from weir.leases where key like '%%fork'") == [(1,)]


@jobs.job(max_attempts=1)
def starts_a_program(keeps_gil):
    program = subprocess.Popen(["sleep", "60"])
    sql("insert into runs (pid) values (%s) returning id", program.pid)
    (ctypes.PyDLL(None).sleep if keeps_gil else time.sleep)(60)


@job
def grows(megabytes):
    with recorded("grows", megabytes):
        hoard.append(b"x" * (megabytes << 20))
