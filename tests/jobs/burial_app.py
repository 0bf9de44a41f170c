"""Jobs that each fail for good in another way, under Sentry's stock integration."""

import json
import logging
import os
import signal
import time
from pathlib import Path

import sentry_sdk
from sentry_sdk.integrations.logging import LoggingIntegration

from pgweir import Jobs, PermanentFailure

jobs = Jobs()


def note(*what):
    with Path(os.environ["BURIALS"]).open("a") as file:
        print(json.dumps(what), file=file)


class ToFile(sentry_sdk.transport.Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            error = event["exception"]["values"][-1]
            frames = (error.get("stacktrace") or {}).get("frames", [{}])
            note(
                "sentry", event["logentry"]["params"][1], error["type"], frames[-1].get("function")
            )


sentry_sdk.init(
    "http://key@127.0.0.1/1",
    transport=ToFile,
    integrations=[LoggingIntegration(event_level=logging.ERROR)],
    auto_enabling_integrations=False,
)
jobs.on_burial(lambda job: note("hook", job.job))


@jobs.job(max_attempts=2, backoff="0.01 seconds")
def raises():
    raise KeyError


@jobs.job
async def gives_up():
    raise PermanentFailure


@jobs.job(max_attempts=1, timeout=0.1)
def hangs():
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    time.sleep(60)


@jobs.job(max_attempts=1)
def dies():
    os._exit(1)


@jobs.job(max_attempts=1)
def abandoned():
    pass
