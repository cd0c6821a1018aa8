"""Coverage sweep: how often the intervals contain the true cost and sizes, for each kind of data and sketch.

    python -m benchmarks.coverage RESULTS.jsonl [--seeds 40] [--cells 'binary/*' '*/cosine/no-ids'] [--report]

A cell is named KIND/VARIANT/ids or KIND/VARIANT/no-ids. Each run appends one line to RESULTS.jsonl, and runs that
are already in the file are skipped, so a sweep can be interrupted, resumed, or extended with more seeds. The exit
status is 1 if a cell misses a target.
"""

import argparse
import itertools
import sys
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

import faiss
import msgspec
import numpy as np
from sklearn.cluster import KMeans
from threadpoolctl import threadpool_limits

from benchmarks.coverage_data import GENERATORS, generate_points
from sketches import Clustering, Coreset, Sketch
from sketches.clustering.nearest import find_distinct_rows

K = 20
GROUP_K = 3
VARIANTS = ("euclidean", "cosine", "haversine", "weighted", "grouped")
GROUP_SHARES = (0.7, 0.268, 0.03, 0.002)  # the last two groups are also clustered separately
OBJECTIVE_POWERS = {"k-median": 1, "k-means": 2}
MIN_COST_COVERAGE, MIN_SIZE_COVERAGE, MAX_EXCESS = 35 / 40, 0.9, 0.01


class Score(msgspec.Struct):
    """One clustering, compared with the full data."""

    true_cost: float
    cost: float
    cost_covered: bool
    half_width: float | None  # relative to `cost`; None if the interval has no upper bound
    size_coverage: float


class Run(msgspec.Struct):
    cell: str
    seed: int
    reference_cost: float
    scores: dict[str, Score]  # by objective, and by "group N"


class FullData:
    """The distinct rows of a data set with summed weights, on which true costs and sizes are computed."""

    def __init__(self, points: np.ndarray, weights: np.ndarray, metric: str) -> None:
        distinct_points, indices = find_distinct_rows(points.astype(np.float64))
        self.coreset = Coreset(distinct_points, np.bincount(indices, weights), metric=metric)

    def score_clustering(self, result: Clustering) -> Score:
        labels, distances = result.assign(self.coreset.points)
        true_cost = float(self.coreset.weights @ distances ** OBJECTIVE_POWERS[result.objective])
        sizes = np.bincount(labels, self.coreset.weights, result.next_id)[result.ids]
        (lower_cost, upper_cost), (lower_sizes, upper_sizes) = result.cost_interval, result.size_intervals.T
        tolerance = 1 + 1e-6  # for rounding, where an interval has no width
        return Score(
            true_cost,
            result.cost,
            bool(lower_cost / tolerance <= true_cost <= upper_cost * tolerance),
            (upper_cost - lower_cost) / 2 / result.cost if result.cost and upper_cost < np.inf else None,
            float(np.mean((lower_sizes / tolerance <= sizes) & (sizes <= upper_sizes * tolerance))),
        )

    def solve_reference(self) -> float:
        """Return the lower k-means cost of one run each of scikit-learn and faiss on all the points."""
        space, weights = self.coreset.space, self.coreset.weights
        rows = space.embed(self.coreset.points).astype(np.float32)
        sklearn_model = KMeans(K, random_state=0).fit(rows, sample_weight=weights)
        faiss_model = faiss.Kmeans(
            rows.shape[1], K, spherical=space.spherical, max_points_per_centroid=len(rows)
        )
        faiss_model.train(rows, weights.astype(np.float32))
        return min(
            self.coreset.cost(space.restore(centers.astype(np.float64)), "k-means")
            for centers in (sklearn_model.cluster_centers_, faiss_model.centroids)
        )


class Dataset:
    """One kind of data in one variant. It is the same for every seed, with and without ids."""

    def __init__(self, kind: str, variant: str) -> None:
        self.metric = variant if variant in ("cosine", "haversine") else "euclidean"
        self.points = generate_points(kind, self.metric)
        rng, row_count = np.random.default_rng(1), len(self.points)
        # Weights are powers of two, so that copies of a point often have equal weights too.
        self.weights = 2.0 ** np.rint(rng.normal(0, 1.5, row_count)) if variant == "weighted" else None
        self.groups = (
            rng.choice(len(GROUP_SHARES), row_count, p=GROUP_SHARES) if variant == "grouped" else None
        )
        weights = np.ones(row_count) if self.weights is None else self.weights
        self.full_data = FullData(self.points, weights, self.metric)
        self.group_data = {
            group: FullData(self.points[self.groups == group], weights[self.groups == group], self.metric)
            for group in (() if self.groups is None else (2, 3))
        }

    def score_seed(self, seed: int, with_ids: bool, objectives: list[str]) -> dict[str, Score]:
        sketch = Sketch(
            self.points.shape[1],
            dtype="float32",
            seed=seed,
            metric=self.metric,
            weighted=self.weights is not None,
            grouped=self.groups is not None,
        )
        ids = np.arange(len(self.points)) if with_ids else None
        sketch.insert(self.points, ids, weights=self.weights, groups=self.groups)
        coreset = sketch.coreset()
        scores = {
            objective: self.full_data.score_clustering(coreset.cluster(K, objective, seed=seed))
            for objective in objectives
        }
        for group, data in self.group_data.items():
            if str(group) in coreset.groups:  # otherwise `select` raises an error
                result = coreset.select(group=group).cluster(GROUP_K, seed=seed)
                scores[f"group {group}"] = data.score_clustering(result)
        return scores


def read_runs(path: Path) -> list[Run]:
    return msgspec.json.Decoder(Run).decode_lines(path.read_bytes()) if path.exists() else []


def run_missing_seeds(
    cells: list[str], seed_count: int, objectives: list[str], finished_runs: list[Run]
) -> Iterator[Run]:
    """Yield a run for each of `cells` and each seed below `seed_count` that is not in `finished_runs`."""
    finished = {(run.cell, run.seed) for run in finished_runs}
    reference_costs = {run.cell.rpartition("/")[0]: run.reference_cost for run in finished_runs}
    for dataset_name, dataset_cells in itertools.groupby(cells, lambda cell: cell.rpartition("/")[0]):
        missing = [key for key in itertools.product(dataset_cells, range(seed_count)) if key not in finished]
        if not missing:
            continue
        dataset = Dataset(*dataset_name.split("/"))
        reference_cost = reference_costs.get(dataset_name) or dataset.full_data.solve_reference()
        for cell, seed in missing:
            yield Run(cell, seed, reference_cost, dataset.score_seed(seed, cell.endswith("/ids"), objectives))


def print_report(runs: list[Run]) -> bool:
    """Print a line for each cell, and return whether all cells meet the targets."""
    runs_by_cell: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        runs_by_cell[run.cell].append(run)
    failed_count = 0
    for cell, cell_runs in runs_by_cell.items():
        excess = np.mean([run.scores["k-means"].true_cost / run.reference_cost - 1 for run in cell_runs])
        passed, columns = excess <= MAX_EXCESS, [f"{cell:<36} excess {excess:+6.2%}"]
        for name in dict.fromkeys(name for run in cell_runs for name in run.scores):
            scores = [run.scores[name] for run in cell_runs if name in run.scores]
            covered_count = sum(score.cost_covered for score in scores)
            size_coverage = np.mean([score.size_coverage for score in scores])
            half_width = np.median(
                [np.inf if score.half_width is None else score.half_width for score in scores]
            )
            passed &= covered_count >= MIN_COST_COVERAGE * len(scores) and size_coverage >= MIN_SIZE_COVERAGE
            columns.append(
                f"{name} {covered_count}/{len(scores)} ±{half_width:.1%} sizes {size_coverage:.0%}"
            )
        failed_count += not passed
        print("ok  " if passed else "FAIL", " | ".join(columns))
    print(f"{len(runs_by_cell) - failed_count} of {len(runs_by_cell)} cells meet the targets")
    return not failed_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path, help="the JSON Lines file to append to")
    parser.add_argument("--seeds", type=int, default=40, help="the number of seeds in each cell")
    parser.add_argument("--cells", nargs="+", default=["*"], help="glob patterns for the names of the cells")
    parser.add_argument("--report", action="store_true", help="run nothing, and report the finished runs")
    parser.add_argument(
        "--k-means-only", action="store_true", help="skip k-median, which saves a third of the time"
    )
    options = parser.parse_args()
    objectives = ["k-means"] if options.k_means_only else list(OBJECTIVE_POWERS)
    all_cells = map("/".join, itertools.product(GENERATORS, VARIANTS, ("ids", "no-ids")))
    cells = [cell for cell in all_cells if any(fnmatch(cell, pattern) for pattern in options.cells)]
    if not cells:
        parser.error(
            f"no cell matches {options.cells}; kinds: {list(GENERATORS)}, variants: {list(VARIANTS)}"
        )
    if not options.report:
        with threadpool_limits(1), options.results.open("ab", buffering=0) as file:
            for run in run_missing_seeds(cells, options.seeds, objectives, read_runs(options.results)):
                file.write(msgspec.json.encode(run) + b"\n")
    runs = [run for run in read_runs(options.results) if run.cell in cells and run.seed < options.seeds]
    sys.exit(0 if print_report(runs) else 1)


if __name__ == "__main__":
    main()
