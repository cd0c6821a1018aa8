import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run_example(broker):
    """Run a command with the broker as its last argument, and return the directory in its last output line."""

    def run_command(*command):
        settings = {"STREAMPROC_WEB_PORT": "0", "STREAMPROC_CLUSTERING_EVERY": "1s"}
        settings["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        process = subprocess.Popen(
            [*command, broker],
            cwd=ROOT,
            env=os.environ | settings,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        try:
            output = process.communicate()[0]
        finally:
            with suppress(ProcessLookupError):  # after a timeout, its worker and servers too
                os.killpg(process.pid, signal.SIGKILL)
        assert process.returncode == 0, output
        directories.append(Path(output.splitlines()[-1].partition(" in ")[2]))
        return directories[-1]

    directories = []
    yield run_command
    for directory in directories:
        assert directory.parent.samefile(tempfile.gettempdir())
        shutil.rmtree(directory)
