"""The results as tables, JSON and a chart."""

import json
import os
import platform
from dataclasses import asdict
from pathlib import Path
from statistics import median

from bench.harness import Load, Options, Result
from bench.sweeps import Point
from pgweir.cli.output import print_table, say
from pgweir.db.dsn import connect


def _work(result: Result) -> str:
    return result.work + ("" if result.durable else " *")


def print_result(result: Result) -> None:
    """One line, as soon as it is measured."""
    ours, theirs = median(result.ours), median(result.theirs)
    say(f"{result.name}: {ours:,.0f} against {theirs:,.0f} a second, ratio {result.ratio:.2f}")


def print_results(results: list[Result], sweep: list[tuple[Point, Load]]) -> None:
    if results:
        print_table(
            ["work", "against", "ours/s", "theirs/s", "ratio"],
            [
                (
                    _work(r),
                    r.against,
                    round(median(r.ours)),
                    round(median(r.theirs)),
                    f"{r.ratio:.2f}",
                )
                for r in results
            ],
        )
        say("* with synchronous_commit off")
    for result in results:
        for name, value in result.notes.items():
            say(f"{result.name}: {name}: {value}")
    if sweep:
        print_table(
            [
                "work *",
                "keys",
                "clients",
                "isolation",
                "old snapshot",
                "calls/s",
                "p50 ms",
                "p99 ms",
                "retries",
            ],
            [
                (
                    p.work,
                    "one" if p.hot else "many",
                    p.clients,
                    p.isolation,
                    "held" if p.old_snapshot else "",
                    round(load.per_second),
                    f"{load.p50_ms:.2f}",
                    f"{load.p99_ms:.2f}",
                    load.retries,
                )
                for p, load in sweep
            ],
        )


def write_json(
    path: Path, options: Options, results: list[Result], sweep: list[tuple[Point, Load]]
) -> None:
    with connect(options.server) as db:
        server = db.info.parameter_status("server_version")
    report = {
        "machine": {"platform": platform.machine(), "cores": os.cpu_count()},
        "versions": {"postgresql": server, "python": platform.python_version()},
        "options": {name: value for name, value in asdict(options).items() if name != "server"},
        "comparisons": [asdict(result) | {"ratio": result.ratio} for result in results],
        "sweep": [asdict(point) | asdict(load) for point, load in sweep],
    }
    path.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")


def draw_chart(path: Path, results: list[Result]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.2 + 0.36 * len(results)), layout="constrained")
    axes = figure.subplots()
    for row, result in enumerate(results):
        color = "#1f6fb2" if result.ratio >= 1 else "#777777"
        axes.plot([1, result.ratio], [row, row], color=color, linewidth=7, solid_capstyle="butt")
        label = f"{result.ratio:.2f}"
        axes.annotate(label, (1.01, row), xycoords=("axes fraction", "data"), va="center")
    axes.axvline(1, color="#bbbbbb", linewidth=1, zorder=0)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(results)), [f"{_work(r)} / {r.against}" for r in results])
    axes.invert_yaxis()
    axes.set_xlabel("pgweir's throughput over the other side's.   * synchronous_commit off")
    figure.savefig(path, dpi=110)
