import re
import subprocess
import sys
from datetime import UTC, datetime

import click
import pytest

from stress.audit import audit
from stress.journal import Counts, Operation
from stress.sabotage import SABOTAGE, sabotage
from stress.world import HITS_PER_SECOND, SLOTS
from tests.support import ROOT, needs_program

DAMAGE = """
    select weir.deduct_credits('u', 1, '1-twice', metadata => '{"moved": true}',
                               allow_overdraft => true)
    from generate_series(1, 2);
    select weir.hold_credits('hot:0', 1, description => '1-block');
    select weir.acquire_lease('1-block', '1 day');

    select weir.add_credits(owner, 9999), weir.deduct_credits(owner, 5000)
    from unnest('{org:15,subscriber:0}'::text[]) owner;
    update budgets set max = 1;
    update plans set amount = 1;

    select weir.override_state('listing', (n * 16)::text, 'active') from generate_series(1, 6) n;
    select weir.apply_transition('listing', '1', 'publish', payload => '{"all_of": 2}');
    delete from weir_private.jobs where job = 'index_listing';
    alter table listings disable trigger user;
    update listings set status = 'featured', user_id = 0;

    select weir.enqueue_job('exclusive'), weir.enqueue_job('tick') from generate_series(1, 50);
    insert into runs select 'exclusive', 'k', 1, now(), 'infinity' from generate_series(1, 2);
    insert into runs values ('orphan', 'k', null, now(), now());
    insert into groups select 'g', weir.open_job_group(), 0;
    select weir.enqueue_job('member', group_id => group_id) from groups;
    select weir.enqueue_job('then', '{"group": "g"}') from generate_series(1, 2);

    insert into closed_books select now(), until, digest_of_books(now(), until)
    from (values (now() + interval '1 day')) closing (until);
    select weir.subscribe('customer:1', 'tier_1', as_of => now());
    update weir_private.subscription_changes set as_of = now();
    select weir.deduct_credits('customer:0', 1000, allow_overdraft => true);
    update tiers set overage_max = 1;

    select weir.deduct_credits('viewer:0', 4, 'stream ' || key)
    from unnest('{live,killed}'::text[]) key;
    insert into last_reports values ('stream killed', 5);
    select weir.deduct_credits('escrow:0', 1);

    update weir_private.credit_owners set version = 0"""

LIES = [
    Operation("any", "1-lost", "accepted", limit_key="counted:0", hits=1),
    Operation("any", "1-twice", "refused"),
    Operation("any", "1-block", "cancelled", used=1),
    Operation("any", "1-failed", "error", error="two\nlines\tand a \\"),
    Operation("any", "live", "accepted", 0, delivered=5),
    Operation("any", "killed", delivered=9),
    Operation(
        "any", "1-event", "accepted", 0, limit_key="customer:0", happened_at=datetime.now(UTC)
    ),
    *[Operation("any", "1-hit", "accepted", 0, limit_key="tight:0", since=1)]
    * (HITS_PER_SECOND + 1),
    *[Operation("any", "1-slot", limit_key="streams:0", since=1, until=2)] * (SLOTS + 1),
]


def storm(*options):
    needs_program("pgbouncer")
    command = [sys.executable, "-m", "stress", "--seconds=540", *options]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    return done


@pytest.fixture
def application(db):
    for script in ("schema.sql", "plans.sql", "billing.sql"):
        db.run((ROOT / "stress" / script).read_text())
    return db


@pytest.mark.timeout(600)
def test_a_short_storm_passes_its_audit():
    assert storm("--operations=2000", "--crashes=2").returncode == 0


@pytest.mark.thorough
@pytest.mark.timeout(600)
def test_the_audit_notices_each_sabotage():
    done = storm("--operations=100", "--crashes=0", *(f"--sabotage={part}" for part in SABOTAGE))
    assert done.returncode == 1
    assert set(re.findall(r"(?m)^ (\S.*?) +[1-9]\d* $", done.stdout)) >= {
        "no balance was ever below zero",
        "no plain insert passed the quota",
        "no acknowledged hit was lost",
        "what was delivered is charged or unpaid",
        "each subscription is that of its newest event",
        "no event was applied twice, or after a newer one",
        "overage never passed the maximum of the plan in force",
        "closed books never changed",
        "each escrow holds the price of a paid order, and else nothing",
        "each group ended once, with `then` or else with `on_failure`",
    }


def test_a_sabotage_that_no_longer_fits_is_an_error(db):
    sabotage(db, "rate")
    with pytest.raises(click.ClickException, match="0 matches"):
        sabotage(db, "rate")


def test_every_check_of_the_audit_can_fail(application, tmp_path):
    application.run(DAMAGE)
    with (tmp_path / "journal").open("wb", buffering=0) as journal:
        for operation in LIES:
            operation.append_to(journal)
    violations = audit(application, tmp_path / "journal")
    assert [check for check, count in violations.items() if not count] == []


def test_a_line_is_counted_once_and_only_when_it_is_whole(tmp_path):
    path = tmp_path / "journal"
    with path.open("wb", buffering=0) as writer, path.open("rb") as reader:
        counts, seen = Counts(reader), []
        for part in (b"add\t1\taccepted\t1\nadd\t2\tref", b"used\t1\n", b"add\t3\tunknown\t1\n"):
            writer.write(part)
            counts.update()
            seen.append(counts.answered())
    assert seen == [1, 2, 2]
