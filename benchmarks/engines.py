"""Spark and Dask on a Parquet dataset: against MLlib's KMeans, and two workers against one."""

import math
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet
from sklearn.metrics import pairwise_distances_argmin_min

from benchmarks.measuring import Options, Table, generate_mixture, measure_seconds
from sketches import Sketch
from sketches.adapters.arrow import MERGE_FAN_IN, SketchBuilder, merge_sketches
from sketches.dynamic.settings import estimate_memory_bytes
from tests.engines.clusters import run_dask, run_spark

DIM, K = 16, 20
COLUMNS = [f"feature_{index}" for index in range(DIM)]
WARM_UP_ROWS = 50_000
EXECUTOR_MEGABYTES = 4096  # MLlib caches the points, and two executors of this size hold them all in memory
ESTIMATED_ROWS, ESTIMATED_CORES = 10**10, 100
SPARK_SHUFFLE_PARTITIONS = 200


class Fit(NamedTuple):
    seconds: float
    centers: np.ndarray


def measure_tables(options: Options) -> Iterator[Table]:
    file_count, file_rows = (4, 100_000) if options.quick else (20, 1_000_000)
    row_count = file_count * file_rows
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        _write_dataset(directory / "warm-up", 2, WARM_UP_ROWS)
        _write_dataset(directory / "data", file_count, file_rows)
        sketch, merge_seconds, solve_seconds = _measure_serial_steps(directory / "data/0.parquet")
        spark_fits = {count: _run_pinned(_measure_spark, directory, count) for count in (2, 1)}
        dask_fits = {count: _run_pinned(_measure_dask, directory, count) for count in (2, 1)}
    X, peer = generate_mixture(file_rows, DIM), spark_fits[2]["peer"]
    engines = {"Spark": spark_fits, "Dask": dask_fits}
    seconds = {name: [fits[count]["ours"].seconds for count in (1, 2)] for name, fits in engines.items()}
    yield Table(
        "Against MLlib",
        f"`build_sketch` and `cluster({K}, 'k-means')` against Spark MLlib's `KMeans(k={K})` at its defaults, on "
        f"{row_count:,} rows of {DIM} float64 columns from fifty Gaussian groups, in {file_count} Parquet files. A "
        "worker is a process with one task slot, and each cluster, with its driver, is pinned to one core for each "
        "worker. Each time is one run, from reading the files to the centres, after a warm-up on a small dataset; "
        f"the cost is over the first {len(X):,} rows.",
        ["method", "seconds, 1 worker", "seconds, 2 workers", "2 against 1", "speed against MLlib", "cost"],
        [
            ["MLlib", None, peer.seconds, None, None, None],
            *(
                [
                    f"streamproc on {name}",
                    *seconds[name],
                    f"{seconds[name][0] / seconds[name][1]:.2f}×",
                    f"{peer.seconds / seconds[name][1]:.1f}×",
                    f"{_compute_cost(fits[2]['ours'], X) / _compute_cost(peer, X) - 1:+.1%}",
                ]
                for name, fits in engines.items()
            ),
        ],
    )
    yield _estimate_large_job(
        {name: 2 * (each[1] - solve_seconds) / row_count for name, each in seconds.items()},
        sketch,
        merge_seconds,
        solve_seconds,
    )


def _write_dataset(directory: Path, file_count: int, file_rows: int) -> None:
    directory.mkdir()
    for index in range(file_count):
        X = generate_mixture(file_rows, DIM, seed=index).astype(np.float64).round(6)
        table = pa.table(list(X.T), COLUMNS)
        pyarrow.parquet.write_table(table, directory / f"{index}.parquet", use_dictionary=False)


def _compute_cost(fit: Fit, X: np.ndarray) -> float:
    return float(np.square(pairwise_distances_argmin_min(X.astype(np.float64), fit.centers)[1]).sum())


def _measure_serial_steps(path: Path) -> tuple[Sketch, float, float]:
    """Return the sketch of one file, and the seconds for adding it to a total and for solving it."""
    data = SketchBuilder(COLUMNS, columns=COLUMNS).sketch_partition(
        pyarrow.parquet.read_table(path).to_batches()
    )
    merge_seconds = measure_seconds(lambda: merge_sketches([data] * MERGE_FAN_IN)) / MERGE_FAN_IN
    solve_seconds = measure_seconds(lambda: Sketch.from_bytes(data).cluster(K, "k-means"))
    return Sketch.from_bytes(data), merge_seconds, solve_seconds


def _run_pinned(
    measure: Callable[[Path, int], dict[str, Fit]], directory: Path, core_count: int
) -> dict[str, Fit]:
    """Call `measure` in a new process that, with all of its descendants, can use only `core_count` cores."""
    process = psutil.Process()
    cores = process.cpu_affinity()
    process.cpu_affinity(cores[:core_count])
    try:
        with ProcessPoolExecutor(1, get_context("spawn")) as executor:
            return executor.submit(measure, directory, core_count).result()
    finally:
        process.cpu_affinity(cores)


def _measure_fit(fit: Callable[[str], Any], directory: Path) -> Fit:
    fit(str(directory / "warm-up"))
    start = time.perf_counter()
    centers = np.array(fit(str(directory / "data")))
    return Fit(time.perf_counter() - start, centers)


def _measure_spark(directory: Path, worker_count: int) -> dict[str, Fit]:
    from pyspark.ml.clustering import KMeans
    from pyspark.ml.feature import VectorAssembler

    from sketches.adapters.spark import build_sketch

    def fit_sketch(path: str) -> np.ndarray:
        return build_sketch(spark.read.parquet(path), columns=COLUMNS).cluster(K, "k-means").centers

    def fit_mllib(path: str) -> list[np.ndarray]:
        vectors = VectorAssembler(inputCols=COLUMNS, outputCol="features").transform(spark.read.parquet(path))
        return KMeans(k=K).fit(vectors).clusterCenters()

    with run_spark(directory / "spark", worker_count, EXECUTOR_MEGABYTES, is_short_lived=False) as spark:
        fits = {"ours": _measure_fit(fit_sketch, directory)}
        if worker_count == 2:
            fits["peer"] = _measure_fit(fit_mllib, directory)
    return fits


def _measure_dask(directory: Path, worker_count: int) -> dict[str, Fit]:
    import dask.dataframe as dd

    from sketches.adapters.dask import build_sketch

    def fit_sketch(path: str) -> np.ndarray:
        return build_sketch(dd.read_parquet(path), columns=COLUMNS).cluster(K, "k-means").centers

    with run_dask(directory / "dask", worker_count):
        return {"ours": _measure_fit(fit_sketch, directory)}


def _estimate_large_job(
    core_seconds_per_row: dict[str, float], sketch: Sketch, merge_seconds: float, solve_seconds: float
) -> Table:
    large_bytes, small_bytes = (
        estimate_memory_bytes(sketch.settings, count, with_ids=False)
        for count in (ESTIMATED_ROWS, len(sketch))
    )
    # The merges on the critical path, in the levels of the tree that have fewer tasks than there are cores.
    serial_merge_counts = {
        "Spark": MERGE_FAN_IN + SPARK_SHUFFLE_PARTITIONS // MERGE_FAN_IN,
        "Dask": MERGE_FAN_IN * math.ceil(math.log(ESTIMATED_CORES, MERGE_FAN_IN)),
    }
    rows: list[list[object]] = []
    for name, core_seconds in core_seconds_per_row.items():
        steps = [
            core_seconds * ESTIMATED_ROWS / ESTIMATED_CORES,
            serial_merge_counts[name] * merge_seconds * large_bytes / small_bytes,
            solve_seconds * large_bytes / small_bytes,
        ]
        rows.append([name, 1 / core_seconds, *steps, sum(steps)])
    return Table(
        f"An estimate for {ESTIMATED_ROWS // 10**9} billion rows on {ESTIMATED_CORES} cores",
        "This is an estimate, not a measurement: it assumes that each core keeps the rate of the two-worker run, so "
        "that storage and the network keep up and no task straggles. Adding the sketch of one file to a total took "
        f"{merge_seconds:.3f} s and solving it {solve_seconds:.2f} s; both are multiplied by "
        f"{large_bytes / small_bytes:.1f}, the growth of the sketch to about {large_bytes / 1e6:.0f} MB. The last "
        "merges are those levels of the tree that cannot use every core.",
        ["engine", "measured rows/s per core", "scan, s", "last merges, s", "solve, s", "estimated total, s"],
        rows,
    )
