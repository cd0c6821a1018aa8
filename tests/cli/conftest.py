import pytest
from click.testing import CliRunner

from streamproc.cli import main


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run a command in an empty directory. An exception that would show a traceback fails the test."""
    monkeypatch.chdir(tmp_path)

    def invoke_command(command, *, stdin=None, status=0):
        result = CliRunner().invoke(main, command, input=stdin, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return invoke_command
