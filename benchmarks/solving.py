"""The solver's speed against refitting on every point, and its costs against the best published ones."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import faiss
import numpy as np
from sklearn.cluster import KMeans
from threadpoolctl import threadpool_limits

from benchmarks.measuring import Options, Table, generate_mixture, measure_seconds
from sketches import Coreset, Sketch
from sketches.threads import call_with_threads

HIGH_EFFORT = 10
OBJECTIVES = {"kmedian": "k-median", "kmeans": "k-means"}


def measure_tables(options: Options) -> Iterator[Table]:
    with threadpool_limits(1):
        results = [call_with_threads(1, _measure_refits, 100_000 if options.quick else 10_000_000)]
        if options.data:
            results.append(call_with_threads(1, _measure_published_gaps, options.data, options.quick))
    yield from results


def _time_call[T](function: Callable[[], T]) -> tuple[T, float]:
    start_time = time.perf_counter()
    return function(), time.perf_counter() - start_time


def _build_sketch(X: np.ndarray, max_k: int) -> Sketch:
    sketch = Sketch(X.shape[1], max_k=max_k, dtype="float32")
    sketch.insert(X, np.arange(len(X)))
    return sketch


def _fit_faiss(X: np.ndarray, k: int) -> np.ndarray:
    model = faiss.Kmeans(X.shape[1], k, seed=0)
    model.train(X)
    return np.asarray(model.centroids)


def _compute_kmeans_cost(X: np.ndarray, centers: np.ndarray) -> float:
    blocks = np.array_split(X, len(X) // 100_000 + 1)
    return sum(Coreset(block).cost(centers, "k-means") for block in blocks)


def _load_points(data_directory: Path, name: str) -> np.ndarray:
    with np.load(data_directory / f"{name}.npz") as arrays:
        return np.asarray(arrays["X"])


def _measure_refits(point_count: int, k: int = 20, dim: int = 16) -> Table:
    X, replaced_count = generate_mixture(point_count, dim), point_count // 200
    sketch = _build_sketch(X, k)
    original = sketch.coreset()
    decode_seconds = measure_seconds(sketch.coreset)
    sketch.delete(X[:replaced_count].copy(), np.arange(replaced_count))
    X[:replaced_count] = generate_mixture(replaced_count, dim, seed=1)
    sketch.insert(X[:replaced_count], point_count + np.arange(replaced_count))
    updated = sketch.coreset()

    model, sklearn_seconds = _time_call(lambda: KMeans(k, random_state=0).fit(X))
    faiss_centers, faiss_seconds = _time_call(lambda: _fit_faiss(X, k))
    sklearn_cost = _compute_kmeans_cost(X, model.cluster_centers_)
    rows: list[list[object]] = [
        ["scikit-learn refit", f"{sklearn_seconds * 1e3:,.0f}", "1.0×", "", "1.000"],
        [
            "faiss refit",
            f"{faiss_seconds * 1e3:,.0f}",
            f"{sklearn_seconds / faiss_seconds:.0f}×",
            "",
            f"{_compute_kmeans_cost(X, faiss_centers) / sklearn_cost:.3f}",
        ],
    ]
    for objective in OBJECTIVES.values():
        previous_results = [original.cluster(k, objective, seed=seed) for seed in range(5)]
        cases: list[tuple[str, Coreset, Sequence[object]]] = [
            ("cold", updated, [None] * 5),
            ("warm, nothing changed", original, previous_results),
            ("warm, 0.5% replaced", updated, previous_results),
        ]
        solve_seconds = {}
        for name, coreset, starts in cases:
            runs = [
                partial(coreset.cluster, k, objective, seed=seed, previous=start)
                for seed, start in enumerate(starts)
            ]
            solve_seconds[name] = float(np.median([measure_seconds(run, 1) for run in runs]))
            is_comparable = objective == "k-means" and coreset is updated
            rows.append(
                [
                    f"{objective}, {name}",
                    f"{decode_seconds * 1e3:.0f} + {solve_seconds[name] * 1e3:.0f}",
                    f"{sklearn_seconds / (decode_seconds + solve_seconds[name]):.0f}×",
                    f"{solve_seconds['cold'] / solve_seconds[name]:.1f}×",
                    f"{_compute_kmeans_cost(X, runs[0]().centers) / sklearn_cost:.3f}"
                    if is_comparable
                    else "",
                ]
            )
    return Table(
        "Fresh centres",
        f"{point_count:,} live points from 50 Gaussian groups, d = {dim}, k = {k}, one thread. Our times are decoding "
        "plus the median solve of 5 seeds, intervals included. The peers keep every point and run once with "
        "their defaults, under which faiss fits a sample of 256 points a centre. Costs are on all the points.",
        ["", "ms", "speed ÷ scikit-learn", "solve's speed ÷ cold", "k-means cost ÷ scikit-learn"],
        rows,
    )


def _measure_published_gaps(data_directory: Path, quick: bool) -> Table:
    records = json.loads((data_directory / "best_known.json").read_text())
    seed_count, rows = 1 if quick else 3, list[list[object]]()
    for name in "p654", "u1060", "pcb3038":
        coreset = Coreset(_load_points(data_directory, name))
        cases = [
            record
            for record in records
            if record["instance"] == name and record["objective"] in OBJECTIVES and record["k"] <= 50
        ]
        cases, objective = cases[: 2 if quick else None], OBJECTIVES[cases[0]["objective"]]
        for effort in 1, HIGH_EFFORT:
            gaps, durations = [], []
            for case in cases:
                for seed in range(seed_count):
                    result, duration = _time_call(
                        partial(coreset.cluster, case["k"], objective, seed=seed, effort=effort)
                    )
                    gaps.append(max(result.cost / case["value"] - 1, 0))
                    durations.append(duration)
            mean_milliseconds = np.mean(durations) * 1e3
            rows.append(
                [
                    name,
                    objective,
                    effort,
                    f"{np.mean(gaps):.3%}",
                    f"{max(gaps):.3%}",
                    f"{mean_milliseconds:.0f}",
                ]
            )
    return Table(
        "Against the best published costs",
        f"TSPLIB point sets, at every k up to 50 that has a published cost, with {seed_count} seeds. The search's "
        "constants were chosen with these sets in view, so gaps on other data may be larger. A cost below "
        "the published one counts as a gap of 0.",
        ["points", "objective", "effort", "mean gap", "worst gap", "ms a solve"],
        rows,
    )
