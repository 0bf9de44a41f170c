import signal
from subprocess import CompletedProcess

import pytest
from click.testing import CliRunner

from pgweir.cli import main


@pytest.fixture
def run(weir_dsn, monkeypatch):
    """Like `cli`, but in this process, which is far quicker."""
    runner = CliRunner(env={"PGWEIR_DSN": weir_dsn}, catch_exceptions=False)

    def invoke(*arguments, input=None):
        with monkeypatch.context() as patch:
            patch.setattr(signal, "signal", lambda *_: None)  # The handlers are pytest's.
            result = runner.invoke(main, list(map(str, arguments)), input=input)
        return CompletedProcess(arguments, result.exit_code, result.stdout, result.stderr)

    return invoke
