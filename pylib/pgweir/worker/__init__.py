"""The worker: a supervisor that talks to the queue, and child processes that run the jobs."""
