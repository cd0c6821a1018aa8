"""Small fits and refits beside scikit-learn, and the time to decode wide sketches."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn.cluster import KMeans, MiniBatchKMeans
from threadpoolctl import threadpool_limits

from benchmarks.measuring import Options, Table, generate_mixture, measure_seconds
from sketches import Coreset, Sketch
from sketches.adapters.sklearn import SketchClustering
from sketches.threads import call_with_threads

SEED_COUNT = 3
ROUND_COUNT = 20
WIDE_MAX_K = 1024


def measure_tables(options: Options) -> Iterator[Table]:
    with threadpool_limits(1):
        tables = [
            call_with_threads(1, measure, options.quick)
            for measure in (_measure_fits, _measure_deletions, _measure_batches, _measure_decoding)
        ]
    yield from tables


def _compute_cost(X: np.ndarray, centers: np.ndarray) -> float:
    return Coreset(X).cost(centers, "k-means")


def _measure_fits(quick: bool) -> Table:
    cases = [(5_000, 2, 8), (5_000, 16, 8), (5_000, 8, 20), (5_000, 50, 10)]
    cases += [(30_000, 4, 8)] if quick else [(300_000, 4, 8), (300_000, 16, 20), (1_000_000, 8, 10)]
    rows: list[list[object]] = []
    for row_count, dim, k in cases:
        X, seconds, costs = generate_mixture(row_count, dim).astype(float), [], []
        SketchClustering(k, objective="k-means").fit(X[:50_000])  # loads the kernels
        for seed in range(1 if quick else SEED_COUNT):
            models = KMeans(k, random_state=seed), SketchClustering(k, objective="k-means", random_state=seed)
            seconds.append([measure_seconds(partial(model.fit, X), 1) for model in models])
            costs.append([_compute_cost(X, model.cluster_centers_) for model in models])
        (peer_seconds, own_seconds), (peer_cost, own_cost) = np.mean(seconds, axis=0), np.mean(costs, axis=0)
        timings = [f"{value * 1e3:,.1f}" for value in (peer_seconds, own_seconds)]
        ratios = f"{peer_seconds / own_seconds:.2f}×", f"{own_cost / peer_cost:.3f}"
        rows.append([f"{row_count:,}", dim, k, *timings, *ratios])
    return Table(
        "The estimator's fit",
        '`SketchClustering(k, objective="k-means").fit` beside `KMeans(k).fit`, on float64 points from 50 Gaussian '
        f"groups, on one thread. Both label every row. Means of {SEED_COUNT} seeds; costs are on all the points.",
        [
            "rows",
            "d",
            "k",
            "scikit-learn, ms",
            "streamproc, ms",
            "speed ÷ scikit-learn",
            "cost ÷ scikit-learn",
        ],
        rows,
    )


def _measure_deletions(quick: bool) -> Table:
    deletion_count, rows = 50 if quick else 1_000, list[list[object]]()
    for row_count, dim, k in (12_000, 10, 4), (100_000, 25, 5):
        rng = np.random.default_rng(dim)
        X = rng.normal(size=(k, dim))[rng.integers(k, size=row_count)] + rng.normal(size=(row_count, dim))
        sketch = Sketch(dim)
        sketch.insert(X, np.arange(row_count))
        result = sketch.cluster(k, "k-means", previous=sketch.cluster(k, "k-means"))
        seconds = []
        for row in range(deletion_count):
            start_time = time.perf_counter()
            sketch.delete(X[row : row + 1], [row])
            result = sketch.cluster(k, "k-means", previous=result)
            seconds.append(time.perf_counter() - start_time)
        live_points = X[deletion_count:]
        peers = [KMeans(k, random_state=seed) for seed in range(2 * SEED_COUNT + 1)]
        peer_seconds = np.median([measure_seconds(partial(peer.fit, live_points), 1) for peer in peers])
        cost_ratio = _compute_cost(live_points, result.centers) / np.median([peer.inertia_ for peer in peers])
        timings = [f"{value * 1e3:.2f}" for value in (peer_seconds, np.mean(seconds), max(seconds))]
        rows.append(
            [
                f"{row_count:,}",
                dim,
                k,
                *timings,
                f"{peer_seconds / np.mean(seconds):.0f}×",
                f"{cost_ratio:.4f}",
            ]
        )
    return Table(
        "Delete one point, then refresh",
        f'{deletion_count:,} times, delete one point and call `cluster(k, "k-means", previous=result)`, on k '
        "overlapping Gaussian groups and one thread. Most calls keep the centres without decoding; the mean "
        "includes those that solve. scikit-learn's time and cost are the medians of refits on the remaining points.",
        ["rows", "d", "k", "refit, ms", "mean, ms", "slowest, ms", "speed ÷ refit", "cost ÷ refit"],
        rows,
    )


def _run_rounds(create_model: Any, batches: list[np.ndarray]) -> None:
    model = create_model()
    for batch in batches:
        model.partial_fit(batch).predict(batch)


def _measure_batches(quick: bool, dim: int = 8, k: int = 8) -> Table:
    rows: list[list[object]] = []
    for batch_size in (100,) if quick else (100, 300, 1_000):
        batches = np.split(generate_mixture(ROUND_COUNT * batch_size, dim).astype(float), ROUND_COUNT)
        peer_seconds = measure_seconds(partial(_run_rounds, partial(MiniBatchKMeans, k), batches))
        for objective in "k-means", "k-median":
            create_model = partial(SketchClustering, k, objective=objective)
            seconds = measure_seconds(partial(_run_rounds, create_model, batches))
            timings = [f"{value * 1e3:.0f}" for value in (peer_seconds, seconds)]
            rows.append([f"{batch_size:,}", objective, *timings, f"{seconds / peer_seconds:.1f}"])
    return Table(
        "Small batches",
        f"{ROUND_COUNT} rounds of `partial_fit` and `predict`, d = {dim}, k = {k}, on one thread. Each of our rounds "
        "clusters all rows so far, whereas `MiniBatchKMeans` takes one step on the batch.",
        ["batch rows", "objective", "MiniBatchKMeans, ms", "streamproc, ms", "time ÷ MiniBatchKMeans"],
        rows,
    )


def _measure_decoding(quick: bool) -> Table:
    rows: list[list[object]] = []
    for row_count, dim in [(20_000, 128)] if quick else [(170_000, 128), (1_000_000, 128), (100_000, 1_536)]:
        X, changed_count = generate_mixture(row_count, dim), row_count // 200
        sketch = Sketch(dim, dtype="float32", max_k=WIDE_MAX_K, compact=True)
        sketch.insert(X, np.arange(row_count))
        coreset, seconds = sketch.coreset(), []
        for start in range(0, 3 * changed_count, changed_count):
            ids = np.arange(start, start + changed_count)
            sketch.delete(X[ids], ids)
            sketch.insert(X[ids] + 1, ids)
            seconds.append(measure_seconds(sketch.coreset, 1))
        copy_seconds = measure_seconds(coreset.stored_points.copy)
        timings = [f"{value * 1e3:.0f}" for value in (measure_seconds(sketch.coreset), np.median(seconds))]
        ratio = f"{np.median(seconds) / copy_seconds:.1f}"
        rows.append([f"{row_count:,}", f"{dim:,}", f"{len(coreset):,}", *timings, ratio])
    return Table(
        "Decoding wide sketches",
        f"`Sketch.coreset()` for a compact float32 sketch with max_k = {WIDE_MAX_K:,}, on one thread. The second time "
        "includes applying 1% of changed rows, and is compared with one NumPy copy of the coreset's points.",
        ["rows", "d", "coreset rows", "unchanged, ms", "after 1% changed, ms", "time ÷ one copy"],
        rows,
    )
