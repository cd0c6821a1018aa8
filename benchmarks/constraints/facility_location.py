"""Fixed centres, candidate sites and opening costs: time relative to an unconstrained query, and optimality gaps."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import LinearConstraint, milp
from scipy.spatial.distance import cdist

from benchmarks.measuring import Options, Table, generate_mixture, measure_seconds
from sketches import Coreset, Sketch

K = 20


def measure_tables(options: Options) -> Iterator[Table]:
    yield _measure_query_times(options)
    yield _measure_optimality_gaps(options.quick)


def _measure_query_times(options: Options) -> Table:
    data = {"mixture, 16 columns": (generate_mixture(20_000 if options.quick else 200_000, 16), "euclidean")}
    if options.data:
        data["geonames, haversine"] = np.load(options.data / "geonames.npz")["X"], "haversine"
    rows: list[list[object]] = []
    for name, (X, metric) in data.items():
        sketch = Sketch(dim=X.shape[1], metric=metric)
        sketch.insert(X)
        coreset, sites = sketch.coreset(), np.random.default_rng(0).permutation(X)
        for objective in ("k-median", "k-means"):
            unconstrained = coreset.cluster(K, objective)
            unconstrained_seconds, opening_cost = (
                measure_seconds(partial(coreset.cluster, K, objective)),
                unconstrained.cost / K,
            )
            cases: dict[str, dict[str, Any]] = {
                "5 fixed": {"k": K, "fixed": sites[:5]},
                "100 sites": {"k": K, "candidates": sites[:100]},
                "10,000 sites": {"k": K, "candidates": sites[:10_000]},
                "opening cost": {"k": None, "opening_cost": opening_cost},
                "all three": {
                    "k": None,
                    "opening_cost": opening_cost,
                    "fixed": sites[:5],
                    "candidates": sites[5:1005],
                },
            }
            for case, settings in cases.items():
                query = partial(coreset.cluster, objective=objective, **settings)
                count = len(query().centers)
                rows.append(
                    [name, objective, case, count, round(measure_seconds(query) / unconstrained_seconds, 1)]
                )
    return Table(
        "Time with fixed centres, candidates and opening costs",
        f"Cold queries on a default sketch's coreset, as multiples of a plain one at k = {K}; medians of three. "
        "Sites are random rows. The opening cost is the mean cost of a plain cluster.",
        ["data", "objective", "options", "centres", "time ÷ plain"],
        rows,
    )


def _compute_optimal_cost(costs: np.ndarray, k: int | None, opening_cost: float) -> float:
    """Solve the MILP. Its variables are one indicator for each site, then one for each (site, point) pair."""
    site_count, point_count = costs.shape
    is_site_variable = np.concatenate([np.ones(site_count), np.zeros(site_count * point_count)])
    assignment_matrix = sparse.hstack(
        [
            sparse.csr_array((point_count, site_count)),
            sparse.kron(np.ones((1, site_count)), sparse.eye(point_count)),
        ]
    )
    linking_matrix = sparse.hstack(
        [
            -sparse.kron(sparse.eye(site_count), np.ones((point_count, 1))),
            sparse.eye(site_count * point_count),
        ]
    )
    constraints = [
        LinearConstraint(assignment_matrix, 1, 1),
        LinearConstraint(linking_matrix, ub=0),
        LinearConstraint(is_site_variable, ub=k or site_count),
    ]
    coefficients = np.concatenate([np.full(site_count, opening_cost), costs.ravel()])
    return float(milp(coefficients, constraints=constraints, integrality=is_site_variable, bounds=(0, 1)).fun)


def _measure_optimality_gaps(quick: bool) -> Table:
    rows: list[list[object]] = []
    seed_count = 1 if quick else 5
    for objective, power in (("k-median", 1), ("k-means", 2)):
        for k, opening_cost in ((10, None), (None, 3.0 / power**2)):
            gaps = []
            for seed in range(seed_count):
                rng = np.random.default_rng(seed)
                X, sites = rng.random((200, 2)), rng.random((60, 2))
                centers = (
                    Coreset(X).cluster(k, objective, candidates=sites, opening_cost=opening_cost).centers
                )
                cost = (cdist(centers, X) ** power).min(axis=0).sum() + (opening_cost or 0) * len(centers)
                gaps.append(cost / _compute_optimal_cost(cdist(sites, X) ** power, k, opening_cost or 0) - 1)
            rows.append([objective, f"k = {k}" if k else "opening cost", f"{abs(max(gaps)):.2%}"])
    return Table(
        "Candidate sites beside the optimum",
        f"200 points and 60 sites, uniform in a square; the worst of {seed_count} inputs against scipy's exact MILP.",
        ["objective", "options", "cost above the optimum"],
        rows,
    )
