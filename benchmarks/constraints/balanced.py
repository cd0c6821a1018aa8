"""Size bounds and fairness: how well they hold on all the data, what they cost, and how fast they are."""

import subprocess
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measuring import Options, Table, measure_seconds
from sketches import Coreset, Sketch

OBJECTIVES = ("k-median", "k-means")
PEER_TIMEOUT_SECONDS = 300


def measure_tables(options: Options) -> Iterator[Table]:
    if not options.data:
        return
    stride, seed_count = (40, 1) if options.quick else (1, 3)
    locations = np.load(options.data / "geonames.npz")["X"][::stride]
    adult = np.load(options.data / "adult.npz")
    people = ((adult["X"] - adult["X"].mean(axis=0)) / adult["X"].std(axis=0))[::stride]
    sexes = np.unique(adult["group"], return_inverse=True)[1][::stride]
    yield _measure_size_bounds(locations, seed_count)
    yield _measure_fairness(people, sexes, seed_count)
    if options.peers:
        yield _compare_with_peers(locations, people, sexes, options.peers, 1000 if options.quick else 20_000)


def _run_query(sketch: Sketch, k: int, objective: str, **options: Any) -> tuple[Any, float, float]:
    """Return the result, and its time and cost as multiples of an unconstrained query's."""
    coreset = sketch.coreset()
    run_query = partial(coreset.cluster, k, objective)
    start_time = time.perf_counter()
    result = run_query(**options)
    return (
        result,
        (time.perf_counter() - start_time) / measure_seconds(run_query),
        result.cost / run_query().cost,
    )


def _summarize_measurements(measurements: np.ndarray) -> list[list[object]]:
    """Reduce (seeds, objectives, 3) measurements to the worst error and the median time and cost ratios."""
    return [
        [name, round(100 * float(values[:, 0].max()), 1), *np.median(values[:, 1:], axis=0).round(2).tolist()]
        for name, values in zip(OBJECTIVES, measurements.swapaxes(0, 1), strict=True)
    ]


def _measure_size_bounds(X: np.ndarray, seed_count: int, k: int = 20) -> Table:
    min_size, max_size, measurements = 0.8 * len(X) / k, 1.2 * len(X) / k, np.empty((seed_count, 2, 3))
    for seed in range(seed_count):
        sketch = Sketch(2, seed=seed)
        sketch.insert(X, np.arange(len(X)))
        for index, objective in enumerate(OBJECTIVES):
            result, *ratios = _run_query(sketch, k, objective, min_size=min_size, max_size=max_size)
            sizes = np.bincount(result.predict(X), minlength=k)
            measurements[seed, index] = (
                max(1 - sizes.min() / min_size, sizes.max() / max_size - 1, 0),
                *ratios,
            )
    method = (
        f"All of geonames labelled by `predict` from a default sketch, k = {k}, bounds at ±20% of the mean "
        f"size. The worst excess and the median ratios of {seed_count} seeds."
    )
    return Table(
        "Size bounds",
        method,
        ["objective", "past a bound, %", "time / plain", "cost / plain"],
        _summarize_measurements(measurements),
    )


def _measure_fairness(X: np.ndarray, groups: np.ndarray, seed_count: int, k: int = 10) -> Table:
    measurements = np.empty((seed_count, 2, 3))
    for seed in range(seed_count):
        sketch = Sketch(X.shape[1], seed=seed, grouped=True)
        sketch.insert(X, np.arange(len(X)), groups=groups)
        for index, objective in enumerate(OBJECTIVES):
            result, *ratios = _run_query(sketch, k, objective, fair=0.02)
            labels = np.unique(result.predict(X, groups=groups), return_inverse=True)[1]
            shares = np.bincount(labels, groups) / np.bincount(labels)
            measurements[seed, index] = np.abs(shares - groups.mean()).max(), *ratios
    method = (
        f"All of standardised adult labelled by `predict` from a default sketch, by sex, k = {k}, "
        f"`fair=0.02`. The worst share and the median ratios of {seed_count} seeds."
    )
    return Table(
        "Fairness",
        method,
        ["objective", "share off by, points", "time / plain", "cost / plain"],
        _summarize_measurements(measurements),
    )


def _compare_with_peers(
    locations: np.ndarray, people: np.ndarray, sexes: np.ndarray, python: Path, row_count: int
) -> Table:
    rng, rows = np.random.default_rng(0), []
    X, bounds = rng.choice(locations, row_count, replace=False), (row_count // 25, 3 * row_count // 50)
    run_solver = partial(Coreset(X).cluster, 20, "k-means", min_size=bounds[0], max_size=bounds[1])
    rows.append(["k-means-constrained", *_compare_with_peer(run_solver, python, X=X, k=20, bounds=bounds)])
    selected_rows = np.concatenate([np.flatnonzero(sexes == sex)[: row_count // 80] for sex in (0, 1)])
    X, groups = people[selected_rows], sexes[selected_rows]
    for fair in (0.0001, 0.02):
        run_solver = partial(Coreset(X, groups=groups).cluster, 10, "k-means", fair=fair)
        rows.append(
            [
                f"fair-kmeans, our fair={fair:g}",
                *_compare_with_peer(run_solver, python, X=X, k=10, groups=groups),
            ]
        )
    method = (
        f"k-means-constrained, with its default ten starts: {row_count:,} rows of geonames, k = 20, "
        f"bounds at ±20%. fair-kmeans takes only two groups of equal weight, and no tolerance: {row_count // 80:,} "
        "rows of each sex from adult, k = 10. Times are processor time."
    )
    return Table("Beside other tools", method, ["peer", "our cost / theirs", "their time / ours"], rows)


def _compare_with_peer(run_solver: Any, python: Path, **inputs: Any) -> list[object]:
    start_time = time.process_time()
    cost, elapsed_seconds = run_solver().cost, time.process_time() - start_time
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, "given.npz"), Path(directory, "made.npz")
        np.savez(input_path, **inputs)
        script = Path(__file__).with_name("balanced_peer.py")
        subprocess.run(
            [python, "-P", script, input_path, output_path], check=True, timeout=PEER_TIMEOUT_SECONDS
        )
        with np.load(output_path) as peer_result:
            return [
                round(cost / float(peer_result["cost"]), 3),
                round(float(peer_result["seconds"]) / elapsed_seconds, 1),
            ]
