"""The distortion of the sketch's coreset, and the excess cost of its centres compared with the peers'."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from joblib import Memory
from threadpoolctl import threadpool_limits

from benchmarks import models, scoring
from benchmarks.measuring import Options, Table
from benchmarks.models import K
from benchmarks.scoring import POWERS, Scorer
from sketches import Coreset

REAL_DATASETS = ("geonames", "flights", "shuttle", "kddcup99", "skin", "sift_derived")
PEER_SEED_COUNT = 3
MINIBATCH_SIZE = 4_096  # it takes one step a batch, so smaller batches give it better centres

# The offline search and bico's summaries are slow, and depend on the data alone.
cache_on_disk = Memory(Path.home() / ".cache" / "streamproc-benchmarks", verbose=0).cache

METHOD = (
    "k = 20, a default float32 sketch, mean of {seeds} seeds, in percent; less is better. **Excess** is how much "
    "more the centres cost, on all the points, than the best centres known. Those are the best of this run and of "
    "an offline search: three runs of streamproc's solver on a sketch four times as large, then Lloyd or "
    "Weiszfeld steps on all the points. **Distortion** is the largest factor, up or down, by which the coreset "
    "misjudges a cost, less one, over its own centres and ten fixed sets from the offline best to random points. "
    "The peers' columns are excess, mean of three seeds. betula's and bico's summaries of 5,000 are clustered by "
    "streamproc's solver; MiniBatchKMeans makes one pass in file order, in batches of 4,096."
)


class AccuracyCase(NamedTuple):
    name: str
    X: np.ndarray
    ids: bool = True


def generate_repeated_locations(row_count: int) -> AccuracyCase:
    """Visits without ids to locations in 40 towns, with lognormal popularity."""
    rng, location_count = np.random.default_rng(1), row_count // 30
    towns = rng.integers(40, size=location_count)
    spread = rng.lognormal(2.5, 0.8, (40, 1))[towns]
    locations = rng.uniform(0, 1_000, (40, 2))[towns] + spread * rng.laplace(size=(location_count, 2))
    popularity = rng.lognormal(0, 2, location_count)
    visits = rng.choice(location_count, row_count, p=popularity / popularity.sum())
    return AccuracyCase("repeated places, no ids", locations.round(1).astype(np.float32)[visits], ids=False)


def generate_embeddings(row_count: int, dim: int = 192) -> AccuracyCase:
    """Unit vectors from one Gaussian, whose variance decays slowly across the axes."""
    rng = np.random.default_rng(2)
    rotation = np.linalg.qr(rng.standard_normal((dim, dim)))[0]
    X = (rng.standard_normal((row_count, dim)) * np.arange(1, dim + 1) ** -0.4 + 0.1) @ rotation
    return AccuracyCase("embeddings", (X / np.linalg.norm(X, axis=1, keepdims=True)).astype(np.float32))


def generate_far_groups(row_count: int, dim: int = 5) -> AccuracyCase:
    """One heavy-tailed cluster, and 30 groups of 2 to 300 points at 30 to 10,000 times its scale."""
    rng = np.random.default_rng(3)
    parts = [rng.standard_t(4, (row_count, dim))]
    for distance in np.geomspace(30, 10_000, 30):
        size = int(2 * 150 ** rng.random())
        parts.append(rng.normal(rng.normal(0, distance, dim), rng.uniform(0.5, 5), (size, dim)))
    return AccuracyCase("rare far groups", rng.permutation(np.concatenate(parts)).astype(np.float32))


def generate_cases(options: Options) -> Iterator[AccuracyCase]:
    if options.data:
        for name in ("shuttle",) if options.quick else REAL_DATASETS:
            yield AccuracyCase(name, models.load_data_set(options.data, name))
    for generate, row_count in (
        (generate_repeated_locations, 3_000_000),
        (generate_embeddings, 100_000),
        (generate_far_groups, 600_000),
    ):
        yield generate(row_count // 30 if options.quick else row_count)


def build_peer_summaries(X: np.ndarray, peers: Path | None) -> list[Coreset | None]:
    """Return the summaries of betula and bico. The latter is None without the peers' environment."""
    leaves = models.fit_betula(X).export_coreset()
    tree = cache_on_disk(models.run_bico, ignore=["python"])(X, peers) if peers else None
    return [
        Coreset(leaves.centers, leaves.weights),
        Coreset(tree["points"], tree["weights"]) if tree else None,
    ]


def score_case(case: AccuracyCase, seeds: int, peers: Path | None) -> Iterator[list[float | None]]:
    """For each objective, yield the sketch's distortion and excess, then each peer's excess, in percent."""
    X, ids = case.X, np.arange(len(case.X)) if case.ids else None
    full_scorer, probes = Scorer(X), cache_on_disk(scoring.find_probe_centers)(X)
    coresets = [models.build_sketch(X, ids, seed).coreset() for seed in range(seeds)]
    peer_coresets = build_peer_summaries(X, peers)
    minibatch_centers = [
        models.fit_minibatch(X, seed, MINIBATCH_SIZE).cluster_centers_ for seed in range(PEER_SEED_COUNT)
    ]
    for objective in POWERS:
        probe_costs = [full_scorer.compute_cost(centers, objective) for centers in probes[objective]]
        sketch_costs, distortions = [], []
        for seed, coreset in enumerate(coresets):
            fitted_centers, coreset_scorer = (
                coreset.cluster(K, objective, seed=seed).centers,
                Scorer(coreset.points, coreset.weights),
            )
            sketch_costs.append(full_scorer.compute_cost(fitted_centers, objective))
            estimates = [
                coreset_scorer.compute_cost(centers, objective)
                for centers in [*probes[objective], fitted_centers]
            ]
            distortions.append(
                np.expm1(np.abs(np.log(np.divide(estimates, [*probe_costs, sketch_costs[-1]]))).max())
            )
        peer_centers = [
            []
            if peer_coreset is None
            else [peer_coreset.cluster(K, objective, seed=seed).centers for seed in range(PEER_SEED_COUNT)]
            for peer_coreset in peer_coresets
        ]
        costs = [
            sketch_costs,
            *(
                [full_scorer.compute_cost(centers, objective) for centers in center_sets]
                for center_sets in [*peer_centers, minibatch_centers]
            ),
        ]
        best_cost = min(min(values) for values in [probe_costs, *costs] if values)
        yield [
            100 * np.mean(distortions),
            *(100 * (np.mean(values) / best_cost - 1) if values else None for values in costs),
        ]


def format_percent(value: float | None) -> str | None:
    return None if value is None else f"{value:,.{2 if value < 10 else 0}f}"


def measure_tables(options: Options) -> Iterator[Table]:
    seeds = 2 if options.quick else 10
    rows: dict[str, list[list[object]]] = {objective: [] for objective in POWERS}
    with threadpool_limits(1):
        for case in generate_cases(options):
            for objective, figures in zip(POWERS, score_case(case, seeds, options.peers), strict=True):
                rows[objective].append([case.name, *case.X.shape, *map(format_percent, figures)])
    header = ["data", "points", "d", "distortion", "excess", "betula", "bico", "MiniBatchKMeans"]
    yield Table("k-median", METHOD.format(seeds=seeds), header, rows["k-median"])
    yield Table("k-means", "The same, with squared distances.", header, rows["k-means"])
