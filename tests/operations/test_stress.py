import subprocess
import sys

import pytest

from stress.audit import CHECKS, audit
from tests.support import ROOT


@pytest.mark.timeout(600)
def test_a_short_storm_passes_its_audit():
    options = ["--operations=3000", "--crashes=2", "--seed=1", "--seconds=540"]
    subprocess.run([sys.executable, "-m", "stress", *options], cwd=ROOT, check=True)


def test_every_check_of_the_audit_can_fail(db, tmp_path):
    db.run((ROOT / "stress" / "schema.sql").read_text())
    db.run("""
        select weir.deduct_credits('u', 1, '1-twice', allow_overdraft => true)
          from generate_series(1, 2);
        select weir.override_state('listing', (n * 8)::text, 'active') from generate_series(1, 4) n;
        select weir.add_credits('user:1', 9), weir.apply_transition('listing', '1', 'publish');
        select weir.spend_rate_limit('k', 999, '1 day', 999), weir.enqueue_job('exclusive');
        delete from weir_private.jobs where job = 'index_listing';
        update weir_private.credit_owners set version = 0;
        insert into runs select 'exclusive', 'k', 1, now(), 'infinity' from generate_series(1, 2);
        insert into runs values ('orphan', 'k', null, now(), now());
        alter table listings disable trigger user;
        update listings set status = 'featured', user_id = 0""")
    (journal := tmp_path / "journal").write_text("entry\t1-lost\n")
    assert {name for name, violations in audit(db, journal).items() if violations} == set(CHECKS)
