"""On real data: the coverage of the intervals, and the stability of warm-started clusters.

    python -m benchmarks.intervals DATA coverage [--seeds 100] [--cases geonames skin] [--objective k-means]
    python -m benchmarks.intervals DATA steadiness [--seeds 10]

DATA is a directory of NAME.npz files, each with its points under the key `X`.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.coverage import FullData
from sketches import Clustering, Sketch
from sketches.validation import OBJECTIVE_POWERS

UPDATE_COUNT, UPDATE_SHARE = 10, 0.005


def build_sketch(points: np.ndarray, live_rows: np.ndarray, seed: int) -> Sketch:
    sketch = Sketch(points.shape[1], seed=seed)
    sketch.insert(points[live_rows], live_rows)
    return sketch


def compute_true_cost(result: Clustering, points: np.ndarray) -> float:
    return float((result.assign(points)[1] ** OBJECTIVE_POWERS[result.objective]).sum())


def measure_coverage(name: str, points: np.ndarray, seed_count: int, objective: str) -> None:
    """Score cold solves, warm starts after 5% of the points are deleted, and another seed's centres ("given")."""
    full_data, scores = FullData(points, np.ones(len(points)), "euclidean"), defaultdict(list)
    previous_results: dict[int, Clustering] = {}
    for seed in range(seed_count):
        sketch = build_sketch(points, np.arange(len(points)), seed)
        coreset = sketch.coreset()
        results = {k: coreset.cluster(k, objective, seed=seed) for k in (20, 100)}
        for k, result in results.items():
            scores["cold", k].append(full_data.score_clustering(result))
        if seed % 4 == 1:
            deleted_rows = np.random.default_rng(seed).choice(len(points), len(points) // 20, replace=False)
            sketch.delete(points[deleted_rows], deleted_rows)
            live_points, updated_coreset = np.delete(points, deleted_rows, axis=0), sketch.coreset()
            live_data = FullData(live_points, np.ones(len(live_points)), "euclidean")
            for k, result in results.items():
                warm_result = updated_coreset.cluster(k, objective, previous=result)
                scores["warm", k].append(live_data.score_clustering(warm_result))
                evaluated = coreset.evaluate(previous_results[k].centers, objective)
                scores["given", k].append(full_data.score_clustering(evaluated))
        previous_results = results
    for (kind, k), runs in scores.items():
        half_widths = [np.inf if run.half_width is None else run.half_width for run in runs]
        print(
            f"{name} {kind} k={k}: cost covered {sum(run.cost_covered for run in runs)}/{len(runs)}, "
            f"half-width {np.mean(half_widths):.1%} (max {max(half_widths):.1%}), "
            f"sizes covered {np.mean([run.size_coverage for run in runs]):.1%}",
            flush=True,
        )


def generate_windows(order: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the live rows at the start and after each update: a window that slides along `order`."""
    step = int(len(order) * UPDATE_SHARE)
    for update in range(UPDATE_COUNT + 1):
        yield order[update * step : len(order) - (UPDATE_COUNT - update) * step]


def replace_live_rows(sketch: Sketch, points: np.ndarray, old_rows: np.ndarray, new_rows: np.ndarray) -> None:
    deleted_rows = np.setdiff1d(old_rows, new_rows, assume_unique=True)
    inserted_rows = np.setdiff1d(new_rows, old_rows, assume_unique=True)
    sketch.delete(points[deleted_rows], deleted_rows)
    sketch.insert(points[inserted_rows], inserted_rows)


def measure_steadiness(name: str, points: np.ndarray, seed_count: int, objective: str, k: int = 20) -> None:
    for kind in ("random", "file order"):
        reassigned_shares, id_change_count = [], 0
        for seed in range(seed_count):
            rng = np.random.default_rng(seed)
            order = rng.permutation(len(points)) if kind == "random" else np.arange(len(points))
            live_rows, *windows = generate_windows(order)
            sketch = build_sketch(points, live_rows, seed)
            result = sketch.cluster(k, objective)
            for window in windows:
                replace_live_rows(sketch, points, live_rows, window)
                previous, result = result, sketch.cluster(k, objective, previous=result)
                common_points, live_rows = (
                    points[np.intersect1d(live_rows, window, assume_unique=True)],
                    window,
                )
                reassigned_shares.append(
                    np.mean(previous.predict(common_points) != result.predict(common_points))
                )
                id_change_count += bool(result.changes)
        shares = np.array(reassigned_shares)
        print(
            f"{name}, {kind}: {len(shares)} updates reassign {shares.mean():.3%} (max {shares.max():.3%}); "
            f"{np.sum(shares >= 0.005)} reach 0.5%, {id_change_count} change an id",
            flush=True,
        )

    # A window of a third of the points slides along the first column, until no initial point is live.
    order, window_size = np.argsort(points[:, 0], kind="stable"), len(points) // 3
    for step_count in (1, 20):
        excess = []
        for seed in range(seed_count):
            live_rows = order[:window_size]
            sketch = build_sketch(points, live_rows, seed)
            result = sketch.cluster(k, objective)
            for start in np.linspace(0, 2 * window_size, step_count + 1)[1:].astype(int):
                replace_live_rows(sketch, points, live_rows, window := order[start : start + window_size])
                live_rows, result = window, sketch.cluster(k, objective, previous=result)
            cold_cost = compute_true_cost(sketch.cluster(k, objective), points[live_rows])
            excess.append(compute_true_cost(result, points[live_rows]) / cold_cost - 1)
        print(
            f"{name}, drift in {step_count}: {np.mean(excess):+.2%} over a cold solve (max {max(excess):+.2%})"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("sweep", choices=["coverage", "steadiness"])
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--cases", nargs="+")
    parser.add_argument("--objective", choices=OBJECTIVE_POWERS, default="k-median")
    options = parser.parse_args()
    run_sweep, default_seed_count, default_cases = {
        "coverage": (measure_coverage, 100, ["geonames", "flights", "shuttle", "skin"]),
        "steadiness": (measure_steadiness, 10, ["geonames"]),
    }[options.sweep]
    for name in options.cases or default_cases:
        points = np.load(options.data / f"{name}.npz")["X"].astype(np.float32)
        run_sweep(name, points, options.seeds or default_seed_count, options.objective)


if __name__ == "__main__":
    main()
