import json
from pathlib import Path
from typing import Any

import click
from rich.text import Text

from pgweir import Finding, InvalidArgument, Weir, read_definition
from pgweir.cli.options import json_option, pass_weir
from pgweir.cli.output import print_json, print_table, progress, say
from pgweir.lifecycles.graph import mermaid
from pgweir.text import printable

file_argument = click.argument("file", type=Path)


@click.group("lifecycle")
def command() -> None:
    """Define and inspect lifecycles."""


def _report(findings: list[Finding]) -> None:
    for finding in findings:
        say(f"{finding.severity}: {finding.path}: {finding.message}")


@command.command()
@file_argument
@pass_weir
def define(weir: Weir, file: Path) -> None:
    """Attach the lifecycle in FILE (TOML or JSON), or replace it."""
    definition = read_definition(file)
    result = weir.define_lifecycle(definition)
    done = "is now at" if result.changed else "is unchanged, at"
    say(f"Lifecycle {result.lifecycle} {done} revision {result.revision}.")
    _report(weir.validate_lifecycle(definition))


@command.command()
@file_argument
@json_option
@pass_weir
def validate(weir: Weir, file: Path, as_json: bool) -> None:
    """Check FILE against the database, and change nothing. Exits 1 on an error."""
    findings = weir.validate_lifecycle(read_definition(file))
    has_errors = any(finding.severity == "error" for finding in findings)
    if as_json:
        print_json(findings)
    else:
        _report(findings)
        say("The definition is not valid." if has_errors else "The definition is valid.")
    raise SystemExit(has_errors)


def _rules(rules: dict[str, Any], *leaving_out: str) -> Text:
    shown = sorted(rules.keys() - set(leaving_out))
    lines = [f"{key} {json.dumps(rules[key], ensure_ascii=False)}" for key in shown]
    return Text("\n".join(map(printable, lines)))


@command.command()
@click.argument("name")
@json_option
@pass_weir
def show(weir: Weir, name: str, as_json: bool) -> None:
    """Show a lifecycle. With --json, as a file that define accepts."""
    definition = weir.lifecycle(name).definition()
    if as_json:
        print_json(definition)
        return
    print_table(
        ["lifecycle", "settings"], [(name, _rules(definition, "name", "states", "transitions"))]
    )
    click.echo()
    print_table(["state", "rules"], [(s, _rules(r)) for s, r in definition["states"].items()])
    click.echo()
    print_table(
        ["transition", "from", "to", "rules"],
        [
            (transition, ", ".join(rules["from"]), rules["to"], _rules(rules, "from", "to"))
            for transition, rules in definition["transitions"].items()
        ],
    )


@command.command()
@click.argument("name")
@pass_weir
def graph(weir: Weir, name: str) -> None:
    """Print a lifecycle as a Mermaid diagram."""
    lifecycle = weir.lifecycle(name)
    definition, edges = lifecycle.definition(), lifecycle.edges()
    if definition["transitions"] and not edges:
        raise InvalidArgument(f"lifecycle {name!r} is detached; define it again")
    click.echo(mermaid(definition, edges))


@command.command()
@click.argument("name")
@click.option("--batch-size", default=1000, show_default=True, help="Rows per transaction.")
@pass_weir
def adopt(weir: Weir, name: str, batch_size: int) -> None:
    """Give existing rows their records and expiries. Safe to stop and run again."""
    lifecycle, after, adopted = weir.lifecycle(name), None, 0
    with progress() as bar:
        task = bar.add_task("Adopting", total=lifecycle.estimated_rows())
        while True:
            batch = lifecycle.adopt(after, batch_size)
            adopted += batch.adopted
            bar.advance(task, batch.seen)
            if (after := batch.last_subject) is None:
                break
    say(f"Adopted {adopted} row(s).")


@command.command()
@click.argument("name")
@pass_weir
def detach(weir: Weir, name: str) -> None:
    """Take the triggers off the table, and keep the records."""
    weir.lifecycle(name).detach()
    say(f"Lifecycle {name} is detached. Its table is unguarded until it is defined again.")


@command.command()
@click.argument("name")
@click.confirmation_option(prompt="Delete its counters, freezes and schedules?")
@pass_weir
def drop(weir: Weir, name: str) -> None:
    """Detach a lifecycle and delete its records. History stays."""
    weir.lifecycle(name).drop()
    say(f"Lifecycle {name} is dropped.")
