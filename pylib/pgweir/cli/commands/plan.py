import json
from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

import click

from pgweir import Plan, Weir
from pgweir.cli.options import (
    idempotency_option,
    json_option,
    on_change_option,
    pass_weir,
    time_option,
)
from pgweir.cli.output import print_json, print_records, print_table, say
from pgweir.cli.owners import subscription_text

as_of_option = time_option("--as-of", "When the payment provider says that this happened")


@click.group("plan")
def command() -> None:
    """Define named plans, and put owners on them."""


@command.command()
@click.argument("file", type=Path)
@click.option(
    "--on-change",
    type=click.Choice(["next_period", "keep_usage"]),
    default="next_period",
    show_default=True,
    help="Whether subscribers' allowances and budgets change in the current period too.",
)
@json_option
@pass_weir
def define(weir: Weir, file: Path, as_json: bool, **options: Any) -> None:
    """Define the plan in FILE (TOML or JSON), or replace it. A bad file changes nothing."""
    result = weir.define_plan(file, **options)
    if as_json:
        print_json(result)
    else:
        done = "is now at" if result.changed else "is unchanged, at"
        say(f"Plan {result.plan} {done} revision {result.revision}.")


@command.command("list")
@json_option
@pass_weir
def list_(weir: Weir, as_json: bool) -> None:
    """List the plans."""
    print_records(_plans(weir), "plan revision", as_json)


@command.command()
@click.argument("name")
@json_option
@pass_weir
def show(weir: Weir, name: str, as_json: bool) -> None:
    """Show a plan. With --json, as a file that define accepts."""
    plan = next((plan for plan in _plans(weir) if plan.plan == name), None)
    if plan is None:
        raise _no_plan(name)
    if as_json:
        print_json(plan.definition)
    else:
        say(f"Plan {name}, revision {plan.revision}")
        print_table(["kind", "name", "terms"], _limits(plan.definition))


def _plans(weir: Weir) -> list[Plan]:
    """Every plan. Money that was defined without quotes is a float, which prints an exponent."""

    def exact(terms: dict[str, Any]) -> dict[str, Any]:
        money = [key for key in terms if "currency" in terms and isinstance(terms[key], float)]
        return terms | {key: Decimal(str(terms[key])) for key in money}

    return [
        replace(plan, definition=json.loads(json.dumps(plan.definition), object_hook=exact))
        for plan in weir.plans()
    ]


def _limits(definition: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    """A row for each of the plan's limits. A budget goes by its bucket's name."""
    for kind in ("allowances", "budgets", "rates", "slots", "values"):
        part = definition.get(kind) or {}
        named = (
            [(b.get("bucket", "default"), b) for b in part] if kind == "budgets" else part.items()
        )
        for name, terms in named:
            yield kind, name, _terms(terms)


def _terms(terms: object) -> str:
    if isinstance(terms, dict):
        return ", ".join(f"{key} {_terms(terms[key])}" for key in sorted(terms) if key != "bucket")
    return f"{terms:f}" if isinstance(terms, Decimal) else str(terms)


@command.command()
@click.argument("name")
@pass_weir
def drop(weir: Weir, name: str) -> None:
    """Remove a plan that nobody is on. Exits 1 if it is not there."""
    if not weir.drop_plan(name):
        raise _no_plan(name)
    say(f"Plan {name} is dropped.")


def _no_plan(name: str) -> click.ClickException:
    return click.ClickException(f"there is no plan {name!r}")


@command.command()
@click.argument("owner")
@click.argument("plan")
@as_of_option
@on_change_option("keep_usage")
@idempotency_option
@json_option
@pass_weir
def subscribe(weir: Weir, owner: str, plan: str, as_json: bool, **event: Any) -> None:
    """Put OWNER on PLAN."""
    _print_outcome(weir, owner, weir.subscribe(owner, plan, **event), as_json)


@command.command()
@click.argument("owner")
@as_of_option
@on_change_option("next_period")
@idempotency_option
@json_option
@pass_weir
def unsubscribe(weir: Weir, owner: str, as_json: bool, **event: Any) -> None:
    """Take OWNER off its plan, by default when the period ends."""
    _print_outcome(weir, owner, weir.unsubscribe(owner, **event), as_json)


def _print_outcome(weir: Weir, owner: str, applied: bool, as_json: bool) -> None:
    subscription = weir.subscription(owner)
    if as_json:
        print_json({"applied": applied, "subscription": subscription})
    else:
        skipped = "" if applied else "Nothing changed: a repeat, or older than the last event. "
        say(skipped + subscription_text(owner, subscription))
