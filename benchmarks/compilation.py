"""The time that a first `streamproc demo` spends compiling kernels."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial

from benchmarks.measuring import Options, Table, measure_seconds
from sketches.threads import get_thread_count


def measure_demo_seconds(thread_count: int) -> list[float]:
    """Return the wall time of the demo with an empty kernel cache, and then with the cache that it filled."""
    with tempfile.TemporaryDirectory() as directory:
        variables = {"NUMBA_CACHE_DIR": directory, "NUMBA_NUM_THREADS": str(thread_count)}
        command = [sys.executable, "-m", "streamproc", "demo", "--port", "0"]
        run_demo = partial(
            subprocess.run, command, env=os.environ | variables, capture_output=True, check=True
        )
        return [measure_seconds(run_demo, 1) for _ in range(2)]


def measure_tables(options: Options) -> Iterator[Table]:
    rows = []
    for thread_count in [get_thread_count()] if options.quick else sorted({1, get_thread_count()}):
        first, second = measure_demo_seconds(thread_count)
        rows.append([thread_count, first, second, first - second])
    yield Table(
        "The first run",
        "Seconds for `streamproc demo` with an empty kernel cache, and for the next run. The difference is the wait "
        "for the compiler.",
        ["cores", "first run", "second run", "difference"],
        rows,
    )
