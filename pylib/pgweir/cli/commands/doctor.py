from collections.abc import Sequence

import click

from pgweir import HealthFinding, Weir
from pgweir.cli.options import json_option, pass_weir
from pgweir.cli.output import print_json, say
from pgweir.schema import latest_version

_TOPICS = ("sweep", "queue", "triggers", "indexes", "grants", "ownership", "replication", "locks")


@click.command("doctor")
@click.option(
    "--patience", default="5 minutes", show_default=True, help="When due work is stalled."
)
@json_option
@pass_weir
def command(weir: Weir, patience: str, as_json: bool) -> None:
    """Check the database's health. Exits 1 on a problem, and 0 on mere warnings."""
    report(weir, patience, as_json)


def report(weir: Weir, patience: str, as_json: bool, more: Sequence[HealthFinding] = ()) -> None:
    """Prints the database's findings and these further ones, and exits."""
    version = weir.schema_version()
    if version < latest_version():
        findings = [HealthFinding("schema", "problem", "out of date; run `pgweir migrate`")]
    else:
        findings = [*weir.check_health(patience), *more]
    healthy = all(finding.severity != "problem" for finding in findings)

    if as_json:
        print_json({"healthy": healthy, "schema_version": version, "findings": findings})
    else:
        say(f"schema: version {version}")
        for finding in findings:
            say(f"{finding.topic}: {finding.severity}: {finding.message}")
        quiet = [topic for topic in _TOPICS if all(f.topic != topic for f in findings)]
        if version >= latest_version():
            click.echo("".join(f"{topic}: ok\n" for topic in quiet), nl=False)
    raise SystemExit(not healthy)
