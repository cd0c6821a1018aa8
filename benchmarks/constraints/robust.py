"""Outliers and k-center: recovery of outliers from a stream, published radii, minimum sizes, and query times."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from scipy.spatial.distance import cdist

from benchmarks.measuring import Options, Table, generate_mixture, measure_seconds
from sketches import Coreset, Sketch

K, OUTLIER_COUNT = 20, 200


def measure_tables(options: Options) -> Iterator[Table]:
    point_count = 20_000 if options.quick else 1_000_000
    yield _measure_outlier_recovery(point_count)
    if options.data:
        yield _measure_published_radii(options.data, options.quick)
    yield _measure_query_times(point_count // 5)


def _build_coreset(X: np.ndarray) -> Coreset:
    sketch = Sketch(X.shape[1], dtype="float32")
    sketch.insert(X, np.arange(len(X)))
    return sketch.coreset()


def _measure_outlier_recovery(point_count: int) -> Table:
    rows: list[list[object]] = []
    for dim in (2, 16):
        X = generate_mixture(point_count, dim)
        sample, clean = X[:200_000], _build_coreset(X)
        unconstrained = {
            objective: clean.cluster(K, objective).centers for objective in ("k-median", "k-means")
        }
        for distance_factor in (3, 10, 10_000):
            rng = np.random.default_rng(distance_factor)
            outliers = rng.normal(size=(OUTLIER_COUNT, dim))
            outliers *= (
                distance_factor
                * 5
                * dim**0.5
                * rng.uniform(1, 2, (OUTLIER_COUNT, 1))
                / np.linalg.norm(outliers, axis=1)[:, None]
            )
            outliers = outliers.astype(np.float32)
            coreset = _build_coreset(np.vstack([X, outliers]))
            for power, objective in enumerate(unconstrained, 1):
                result = coreset.cluster(K, objective, outliers=OUTLIER_COUNT)
                actual_cost, reference_cost = (
                    (cdist(sample, centers).min(axis=1) ** power).sum()
                    for centers in (result.centers, unconstrained[objective])
                )
                sampled_count, reported_count = (
                    int((cdist(outliers, points).min(axis=1) < 1e-3).sum())
                    for points in (coreset.points, result.outliers)
                )
                rows.append(
                    [
                        dim,
                        distance_factor,
                        objective,
                        sampled_count,
                        reported_count,
                        f"{actual_cost / reference_cost:.4f}",
                    ]
                )
    return Table(
        "Outliers",
        f"{point_count:,} points and {OUTLIER_COUNT} outliers in a default sketch, k = {K}, "
        f"outliers = {OUTLIER_COUNT}. The outliers lie "
        "once to twice the given multiple of the data's spread away. Cost is on up to 200,000 clean points, "
        "relative to the centres from a sketch of the clean points.",
        ["dimension", "distance", "objective", "in the coreset", "reported", "cost"],
        rows,
    )


def _measure_published_radii(data_directory: Path, quick: bool) -> Table:
    rows: list[list[object]] = []
    for record in json.loads((data_directory / "best_known.json").read_text()):
        if record["objective"] == "kcenter_discrete" and record["k"] <= (10 if quick else 50):
            X = np.load(data_directory / f"{record['instance']}.npz")["X"]
            solutions = [Coreset(X).cluster(record["k"], "k-center", candidates=sites) for sites in (X, None)]
            ratios = [
                f"{cdist(X, solution.centers).min(axis=1).max() / record['value']:.3f}"
                for solution in solutions
            ]
            rows.append([record["instance"], record["k"], *ratios])
    return Table(
        "k-center",
        "The radius on TSPLIB instances, relative to the published value for centres at data points.",
        ["instance", "k", "data as candidates", "free centres"],
        rows,
    )


def _measure_query_times(point_count: int) -> Table:
    rows: list[list[object]] = []
    for dim in (2, 16):
        X = generate_mixture(point_count, dim)
        coreset = _build_coreset(X)
        unconstrained = measure_seconds(partial(coreset.cluster, K))
        for objective, constraints in (
            ("k-median", {"outliers": OUTLIER_COUNT}),
            ("k-center", {}),
            ("k-center", {"outliers": OUTLIER_COUNT}),
            ("k-center", {"min_size": point_count // K // 2}),
            ("k-center", {"min_size": point_count // K * 9 // 10}),
        ):
            query = partial(coreset.cluster, K, objective, **constraints)
            result = query()
            row: list[object] = [
                dim,
                f"{objective} {constraints or ''}",
                f"{measure_seconds(query, 1) / unconstrained:.1f}",
                "",
                "",
            ]
            if "min_size" in constraints:
                labels = result.predict(X)
                distances = np.linalg.norm(
                    coreset.points - result.centers[result.predict(coreset.points)], axis=1
                )
                row[3] = f"{np.bincount(labels, minlength=K).min() / constraints['min_size']:.3f}"
                row[4] = f"{distances.max() / result.cost:.3f}"
            rows.append(row)
    return Table(
        "Robust queries",
        f"A default sketch of {point_count:,} points, k = {K}. Time is relative to a plain cold query. Under a minimum "
        "size, `predict` labels all points for the smallest size, and the coreset's points for the radius.",
        ["dimension", "query", "time", "smallest size / minimum", "radius by predict / reported"],
        rows,
    )
