"""Whole commands, from start to exit: clustering a large file, and starting up."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks.measuring import Options, Table, generate_mixture

DIM, K = 8, 20
CHUNK_ROWS = 1_000_000

PEER = """
import json, sys
import pandas
from sklearn.cluster import KMeans
frame = (pandas.read_csv if sys.argv[1].endswith("csv") else pandas.read_parquet)(sys.argv[1])
centers = KMeans(int(sys.argv[2]), random_state=0).fit(frame).cluster_centers_
print(json.dumps({"clusters": [{"center": center} for center in centers.tolist()]}))
"""
# A child's peak memory starts at its parent's, so a small intermediate process starts it.
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
output = subprocess.run(sys.argv[1:], stdout=subprocess.PIPE, text=True, check=True).stdout
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, output, sep="\\n")
"""
CLIENT = "click, rich.table, msgspec, confluent_kafka, kafka"
KERNELS = "click, rich.progress, msgspec, pyarrow.csv, pyarrow.compute, numba"


class Run(NamedTuple):
    seconds: float
    megabytes: float
    output: str


def measure_tables(options: Options) -> Iterator[Table]:
    with tempfile.TemporaryDirectory() as directory:
        # First, as it leaves the kernels compiled.
        yield _measure_start_up(Path(directory), 1 if options.quick else 3)
        yield _measure_large_files(Path(directory), 200_000 if options.quick else 10_000_000)


def _run_python(*arguments: object) -> Run:
    """Run Python with `arguments` and no limit on threads."""
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    command = [sys.executable, "-c", LAUNCHER, sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    seconds, peak, output = done.stdout.split("\n", 2)
    return Run(float(seconds), int(peak) * (1 if sys.platform == "darwin" else 1024) / 1e6, output)


def _generate_chunks(rows: int) -> Iterator[np.ndarray]:
    for first in range(0, rows, CHUNK_ROWS):
        yield generate_mixture(min(CHUNK_ROWS, rows - first), DIM, seed=first).astype(np.float64).round(6)


def _write_files(directory: Path, rows: int) -> list[Path]:
    paths = [directory / f"{rows}.csv", directory / f"{rows}.parquet"]
    schema = pa.schema({f"feature_{i}": pa.float64() for i in range(DIM)})
    with pa.csv.CSVWriter(paths[0], schema) as text, pa.parquet.ParquetWriter(paths[1], schema) as columns:
        for X in _generate_chunks(rows):
            table = pa.table(list(X.T), schema=schema)
            text.write_table(table)
            columns.write_table(table)
    return paths


def _compute_cost(run: Run, X: np.ndarray) -> float:
    from sklearn.metrics import pairwise_distances_argmin_min

    centers = [cluster["center"] for cluster in json.loads(run.output)["clusters"]]
    return float(np.square(pairwise_distances_argmin_min(X, np.array(centers))[1]).sum())


def _build_cluster_command(path: Path) -> list[object]:
    return ["-m", "streamproc", "cluster", path, "--k", K, "--objective", "k-means", "--json"]


def _measure_large_files(directory: Path, rows: int) -> Table:
    result_rows: list[list[object]] = []
    X = next(_generate_chunks(rows))
    for name, path in zip(("CSV", "Parquet"), _write_files(directory, rows), strict=True):
        ours, peer = _run_python(*_build_cluster_command(path)), _run_python("-c", PEER, path, K)
        times = [f"{ours.seconds:.1f}", f"{peer.seconds:.1f}", f"{peer.seconds / ours.seconds:.1f}×"]
        peaks = [f"{ours.megabytes:,.0f}", f"{peer.megabytes:,.0f}", f"{ours.megabytes / peer.megabytes:.0%}"]
        result_rows.append(
            [name, *times, *peaks, f"{_compute_cost(ours, X) / _compute_cost(peer, X) - 1:+.1%}"]
        )
    return Table(
        "Clustering a file",
        f"`streamproc cluster --k {K} --objective k-means` against pandas and scikit-learn's `KMeans`, on {rows:,} "
        f"rows of {DIM} columns from fifty Gaussian groups. Each is one run of a whole process, with its defaults "
        f"and every core. The cost is that of our centres against the peer's, over the first {len(X):,} rows.",
        ["file", "seconds", "peer's seconds", "speed", "peak MB", "peer's peak MB", "memory", "cost"],
        result_rows,
    )


def _measure_start_up(directory: Path, repeats: int) -> Table:
    def measure_median(*arguments: object) -> float:
        return float(np.median([_run_python(*arguments).seconds for _ in range(repeats)]))

    small = _build_cluster_command(_write_files(directory, 20_000)[0])
    _run_python(*small)
    cases: list[tuple[str, list[object], str]] = [
        ("`--help`", ["-m", "streamproc", "--help"], "click"),
        ("`query --help`", ["-m", "streamproc", "query", "--help"], CLIENT),
        ("`produce --help`", ["-m", "streamproc", "produce", "--help"], f"{CLIENT}, pyarrow.compute"),
        ("`cluster`, 20,000 rows", small, KERNELS),
    ]
    rows: list[list[object]] = []
    for name, command, libraries in cases:
        ours, imports = measure_median(*command), measure_median("-c", f"import {libraries}")
        rows.append([name, f"{ours:.2f}", libraries, f"{imports:.2f}", f"{ours - imports:+.2f}"])
    return Table(
        "Start-up",
        "Whole processes with the kernels already compiled, against one that only imports the same libraries; "
        f"the median of {repeats}. A command's `--help` loads the command, and stops before it connects.",
        ["command", "seconds", "its libraries", "seconds to import them", "added"],
        rows,
    )
