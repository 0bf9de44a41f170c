import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.decorators import FC

from pgweir.worker.settings import Settings
from pgweir.worker.supervisor import Worker

_COUNT = click.IntRange(1, 1000)
_SECONDS = click.FloatRange(0, 10**9, min_open=True)


def _setting(name: str, kind: "click.ParamType[Any]", help: str) -> Callable[[FC], FC]:
    default = getattr(Settings, name.replace("-", "_"))
    return click.option(f"--{name}", type=kind, default=default, show_default=True, help=help)


@click.command("worker")
@click.argument("target", metavar="MODULE:JOBS")
@click.option("--dsn", help="The database. Default: that of JOBS.")
@click.option(
    "--queue", "queues", multiple=True, help="Serve this queue; repeatable. Default: all."
)
@_setting("processes", _COUNT, "Children for plain jobs, and as many for async ones.")
@_setting("concurrency", _COUNT, "Async jobs that each child runs at once.")
@_setting("batch-size", _COUNT, "The most jobs to claim in one call.")
@_setting("timeout", _SECONDS, "Seconds that a job may run, unless it says otherwise.")
@_setting("lease", click.FloatRange(1, 10**6), "Seconds until a dead worker's jobs return.")
@_setting("poll", _SECONDS, "Seconds between looks at an empty queue.")
@_setting(
    "shutdown-timeout",
    click.FloatRange(0, 10**9),
    "Seconds from SIGTERM until running jobs are put back.",
)
@_setting("max-jobs", click.IntRange(1), "Replace a child after this many jobs.")
@_setting("max-memory", click.IntRange(1), "Replace a child that has used this many MiB.")
@click.option("--health", metavar="HOST:PORT", help="Answer HTTP probes at /live and /ready.")
@click.option("--reload", is_flag=True, help="Restart when a Python file changes. For development.")
@_setting("log-level", click.Choice(["DEBUG", "INFO", "WARNING", "ERROR"], False), "What to log.")
@click.option(
    "--prepare/--no-prepare", default=None, help="Prepare statements, except behind a pooler."
)
@click.option("--sweep/--no-sweep", default=True, help="Also run the sweep.")
@click.option("--until-empty", is_flag=True, help="Stop once no job is pending or running.")
def command(queues: tuple[str, ...], reload: bool, **options: Any) -> None:
    """Run the jobs that are registered with JOBS, a pgweir.Jobs in MODULE."""
    settings = Settings(queues=list(queues) or None, **options)
    (_work_and_reload if reload else _work)(settings)


def _work(settings: Settings) -> None:
    asyncio.run(Worker(settings).run())


def _work_and_reload(settings: Settings) -> None:
    try:
        import watchfiles
    except ImportError:
        raise click.ClickException("--reload needs: pip install 'pgweir[reload]'") from None
    watchfiles.run_process(
        Path.cwd(),
        target=_work,
        args=(settings,),
        watch_filter=watchfiles.PythonFilter(),
        sigint_timeout=int(settings.shutdown_timeout) + 10,
    )
