import signal
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from bench import report, sweeps
from bench.harness import MissingPeer, Options, Result, compare
from bench.suite import COMPARISONS, USUAL
from pgweir import WeirError
from pgweir.cli.output import say
from pgweir.cluster import Cluster
from pgweir.db.options import ISOLATION_LEVELS

_NAMES = [*(comparison.name for comparison in COMPARISONS), "sweep"]
_SERVER_SETTINGS = {"shared_buffers": "2GB", "max_wal_size": "8GB"}
_POSITIVE = click.IntRange(min=1)


@click.command(context_settings={"show_default": True})
@click.argument("names", nargs=-1, type=click.Choice(_NAMES), metavar="[NAME]...")
@click.option("--all", "everything", is_flag=True, help="Run every benchmark.")
@click.option("--dsn", help="Work in scratch databases on this server. Default: a private server.")
@click.option("--clients", type=click.IntRange(1, 100), default=8, help="For pgbench.")
@click.option("--duration", "seconds", type=_POSITIVE, default=1, help="Seconds for each run.")
@click.option("--isolation", type=click.Choice(ISOLATION_LEVELS), default="read committed")
@click.option("--rounds", type=_POSITIVE, default=3, help="Runs of each side.")
@click.option("--scale", type=click.FloatRange(0, 10), default=1.0, help="Of the data's sizes.")
@click.option("--output", type=Path, default=Path("bench/results"), help="For JSON and the chart.")
def main(
    names: tuple[str, ...], everything: bool, dsn: str | None, output: Path, **chosen: Any
) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    names = tuple(_NAMES) if everything else names or tuple(usual.name for usual in USUAL)
    output.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        options = Options(dsn or stack.enter_context(Cluster(_SERVER_SETTINGS)).dsn(), **chosen)
        results = _run_comparisons(names, options)
        sweep = []
        for point in sweeps.points(options) if "sweep" in names else []:
            sweep.append((point, load := sweeps.measure(point, options)))
            say(f"sweep: {point}: {load.per_second:,.0f} calls/s")
        report.write_json(output / "results.json", options, results, sweep)

    report.print_results(results, sweep)
    try:
        if results:
            report.draw_chart(output / "ratios.png", results)
    except ModuleNotFoundError as error:
        say(f"No chart: {error}")
    say(f"No limit was passed, and every ledger adds up. The results are in {output}.")


def _run_comparisons(names: tuple[str, ...], options: Options) -> list[Result]:
    results = []
    for comparison in COMPARISONS:
        if comparison.name in names:
            try:
                results.append(compare(comparison, options))
                report.print_result(results[-1])
            except (ModuleNotFoundError, MissingPeer) as error:
                say(f"Skipped {comparison.name}: {error}")
    return results


main.help = f"Runs the named benchmarks, by default the usual calls, of {', '.join(_NAMES)}."

if __name__ == "__main__":
    try:
        main()
    except WeirError as error:
        raise SystemExit(f"Error: {error}") from None
