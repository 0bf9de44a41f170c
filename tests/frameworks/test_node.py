import os
import shutil
import subprocess

from tests.support import ROOT, needs_program


def test_a_node_program_that_uses_only_the_sql(weir_dsn, db, tmp_path):
    shutil.copytree(ROOT / "examples" / "node", tmp_path, dirs_exist_ok=True)
    install = [needs_program("npm"), "install", "--no-audit", "--no-fund", "--no-package-lock"]
    subprocess.run(install, cwd=tmp_path, check=True)
    environment = {**os.environ, "PGWEIR_DSN": weir_dsn}
    printed = subprocess.check_output(
        ["node", "checkout.js"], cwd=tmp_path, env=environment, text=True
    )
    assert printed == "3 of 20 orders were paid\nrefused: 10 available\n"
    assert (db.call("credit_balance", "user:1"), db.value("select count(*) from weir.jobs")) == (
        6,
        3,
    )
