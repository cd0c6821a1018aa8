"""One real worker for a benchmark."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def run_worker(directory: Path, settings: str) -> Iterator[subprocess.Popen[bytes]]:
    """Run a worker with the TOML `settings` in `directory`, where it logs to worker.log. Kill it afterwards."""
    (directory / "streamproc.toml").write_text(settings)
    command = [sys.executable, "-m", "streamproc", "worker"]
    with (
        (directory / "worker.log").open("wb") as log,
        subprocess.Popen(command, cwd=directory, stdout=log, stderr=log) as process,
    ):
        try:
            yield process
        finally:
            process.kill()
