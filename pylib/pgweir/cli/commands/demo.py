from importlib.resources import files

import click
from rich.text import Text

from pgweir import Weir
from pgweir.cli.output import print_table, say
from pgweir.cluster import scratch_database
from pgweir.db.dsn import connect
from pgweir.db.options import ISOLATION_LEVELS
from pgweir.demo import imports, plans
from pgweir.demo.bursts import (
    CLIENTS,
    PLAN,
    PRICE,
    PROMOTION_PRICE,
    WALLET,
    Connection,
    Seller,
    value,
)


@click.command("demo")
@click.option("--dsn", help="Work in a scratch database on this server. Default: a private server.")
def command(dsn: str | None) -> None:
    """Watch limits hold under a burst. Exits 1 if one did not."""
    with scratch_database(dsn) as scratch, connect(scratch) as db, Weir(scratch) as weir:
        db.execute((files("pgweir.demo") / "marketplace.sql").read_bytes())
        held = [
            _bursts(scratch, weir, db),
            _one_decision(scratch, weir, db),
            _month(scratch, weir, db),
        ]
        held += [_imports(scratch, db), not weir.verify_credits()]
    if not all(held):
        raise click.ClickException("a limit did not hold")
    click.secho("\nEvery limit held, and the ledger adds up.", fg="green", bold=True)


def _heading(title: str, story: str) -> None:
    click.secho(f"\n{title}", bold=True)
    click.echo(click.wrap_text(story) + "\n")


def _verdict(admitted: int, allowed: int) -> Text:
    if admitted > allowed:
        return Text(f"({admitted - allowed} too many) {admitted}", "red", justify="right")
    return Text(str(admitted), "green", justify="right")


def _bursts(dsn: str, weir: Weir, db: Connection) -> bool:
    _heading(
        "1. A burst",
        f"{CLIENTS} connections at once publish listings on a plan for {PLAN}, then each spend "
        f"{PRICE} from a wallet of {WALLET}. This is how many got through.",
    )
    tallies = []
    for isolation in ISOLATION_LEVELS:
        seller = Seller(dsn, weir, db, isolation)
        tallies += [(isolation, seller.publish_all()), (isolation, seller.spend_all())]
    print_table(
        ["isolation", "limit", "allowed", "check, then write", "pgweir"],
        [
            (level, t.limit, t.allowed, _verdict(t.usual, t.allowed), _verdict(t.pgweir, t.allowed))
            for level, t in tallies
        ],
    )
    return all(tally.pgweir == tally.allowed for _, tally in tallies)


def _one_decision(dsn: str, weir: Weir, db: Connection) -> bool:
    _heading(
        "2. One decision across quota, credits and jobs",
        f"Promoting a listing takes a place in the plan, costs {PROMOTION_PRICE}, and enqueues a "
        f"job. {CLIENTS} connections try it at once, on a wallet of {WALLET}.",
    )
    seller = Seller(dsn, weir, db, "read committed")
    seller.burst(seller.applying("promote"))
    jobs = value(db, "select count(*) from weir.jobs where job = 'index_listing'")
    counts = seller.active("listings"), seller.charges(), jobs
    balance = weir.credits(seller.owner).balance()
    print_table(["listings active", "charges", "jobs", "balance"], [(*counts, balance)])

    db.execute("update plans set max_active = %s where user_id = %s", [counts[0], seller.id])
    draft = value(db, "select max(id) from listings where status = 'draft'")
    click.echo(
        f"\nWith the plan cut to {counts[0]}, one dry run gives every reason against the next:"
    )
    for denial in weir.lifecycle("listing").subject(draft).check("promote").denials:
        say(f"  - {denial.message}")
    return set(counts) == {WALLET // PROMOTION_PRICE}


def _month(dsn: str, weir: Weir, db: Connection) -> bool:
    _heading(
        "3. A month that closes",
        f"A plan gives {plans.ALLOWANCE} a month and up to {plans.OVERAGE} of overage, and each "
        f"team may spend {plans.TEAM_BUDGET}. {CLIENTS} keys of a team at once send a request that "
        f"costs {PRICE}. The demo moves the clock past the month's end; nothing runs in between.",
    )
    months = plans.close_a_month(Seller(dsn, weir, db, "read committed"), weir, dsn)
    print_table(
        ["month", "team", "allowed", "served", "the next is told"],
        [
            (b.month, b.team, b.allowed, _verdict(b.served, b.allowed), b.refusal)
            for b in months.bursts
        ],
    )
    _print_books(months)
    return months.is_as_planned


def _print_books(months: plans.Months) -> None:
    story = (
        f"January is closed, and its overage is what to invoice. Then {plans.LATE} of usage from "
        "its last hour arrives late, and counts in February."
    )
    click.echo(f"\n{click.wrap_text(story)}\n")
    columns = months.closed, months.afterwards, months.february
    names = dict.fromkeys(name for books in columns for name in books.lines)
    print_table(
        ["roll-forward", "January, closed", "after the late usage", "February so far"],
        [
            *((name, *(books.lines.get(name, 0) for books in columns)) for name in names),
            ("the usage report", *(books.usage for books in columns)),
        ],
    )


def _imports(dsn: str, db: Connection) -> bool:
    _heading(
        "4. Job middleware",
        f"{imports.WORKERS} workers run {imports.IMPORTS} imports for {imports.SUPPLIERS} "
        f"suppliers: one at a time for each supplier, and {imports.PER_SECOND} a second in all.",
    )
    tally = imports.run_imports(dsn, db)
    if tally.done != imports.IMPORTS:
        raise click.ClickException(f"only {tally.done} imports ran")
    peaks = _verdict(tally.peak_overlap, 1), _verdict(tally.peak_rate, imports.PER_SECOND)
    print_table(
        ["imports done", "workers used", "most at once per supplier", "most in a second"],
        [(tally.done, tally.workers, *peaks)],
    )
    for summary in tally.summaries:
        say(f"When the last had completed, their group ran its summary job: {summary}.")
    return (
        len(tally.summaries) == 1
        and tally.peak_overlap <= 1
        and tally.peak_rate <= imports.PER_SECOND
    )
