"""Every way to make a coreset, side by side on real data."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks import models, scoring
from benchmarks.accuracy import cache_on_disk, format_percent
from benchmarks.measuring import Options, Table
from benchmarks.models import K
from benchmarks.scoring import POWERS, Scorer
from sketches import Coreset, Sketch
from sketches.coresets.reductions import METHODS
from sketches.summaries import SUMMARIES
from sketches.threads import call_with_threads

DATA = ("geonames", "flights", "shuttle")
SIZE = 5_000
SEEDS = 2
WARM_UP = 6_000  # points: more than SIZE, so that every kernel is loaded before the clock starts

METHOD = (
    "k = 20, one thread. The sketches have their default sizes; summaries and reductions are asked for 5,000 "
    "points. Distortion (k-median) and excess are in percent, as in the accuracy tables. They are means of only "
    "{seeds} seeds (one run for the bico package), so small differences are noise. Each method makes one coreset for "
    "both objectives, and the reductions target k-median. Speed counts all the points, from the array to the "
    "coreset, in the faster run; the bico package's counts insertion alone. Memory is the state's `nbytes`; a "
    "reduction needs all the points at once. Signed weights cannot be clustered, so their distortion is over the "
    "ten fixed sets of centres alone. A dash is a figure that does not exist, or a data set that was refused."
)
HEADER = [
    "data",
    "method",
    "points kept",
    "distortion",
    "excess",
    "k-means excess",
    "M points/s",
    "memory, MB",
    "can delete",
]


class CoresetRun(NamedTuple):
    coreset: Any  # a `Coreset`, or a signed one
    seconds: float
    nbytes: int | None = None


class Scores(NamedTuple):
    distortion: float
    costs: dict[str, float]  # on all the points, of the coreset's own centres, by objective


CoresetBuilder = Callable[[np.ndarray, int], CoresetRun]


def build_from_sketch(X: np.ndarray, seed: int, signed: bool = False, **options: Any) -> CoresetRun:
    start = time.perf_counter()
    sketch = models.apply_in_batches(
        Sketch(X.shape[1], dtype="float32", seed=seed, **options), X, np.arange(len(X))
    )
    coreset = sketch.signed_coreset() if signed else sketch.coreset()
    return CoresetRun(coreset, time.perf_counter() - start, sketch.nbytes)


def build_from_summary(name: str, X: np.ndarray, seed: int) -> CoresetRun:
    start = time.perf_counter()
    summary = SUMMARIES[name](X.shape[1], size=SIZE, max_k=K, seed=seed)
    for part in models.iterate_batches(len(X)):
        summary.insert(X[part])
    return CoresetRun(summary.coreset(), time.perf_counter() - start, summary.nbytes)


def build_by_reduction(name: str, X: np.ndarray, seed: int) -> CoresetRun:
    start = time.perf_counter()
    return CoresetRun(Coreset(X).reduce(SIZE, name, k=K, seed=seed), time.perf_counter() - start)


def build_with_peer(X: np.ndarray, python: Path) -> CoresetRun:
    summary = models.run_bico(X, python)
    return CoresetRun(Coreset(summary["points"], summary["weights"]), len(X) / float(summary["rate"]))


def repeat_build(build: CoresetBuilder, X: np.ndarray, seeds: int) -> list[CoresetRun]:
    try:
        build(X[:WARM_UP], 0)
    except ValueError:  # refused, as too wide a data set is
        return []
    return [build(X, seed) for seed in range(seeds)]


def run_methods(
    X: np.ndarray, seeds: int, peers: Path | None
) -> Iterator[tuple[str, bool, list[CoresetRun]]]:
    """Each method's name, whether it can delete, and its runs."""
    sketches: dict[str, CoresetBuilder] = {
        "default sketch": build_from_sketch,
        "telescoping, signed": partial(build_from_sketch, signed=True, method="telescoping"),
        "telescoping": partial(build_from_sketch, method="telescoping"),
        "heavy-cells": partial(build_from_sketch, method="heavy-cells"),
    }
    for name, build in sketches.items():
        yield name, True, repeat_build(build, X, seeds)
    for name in SUMMARIES:
        yield name, False, repeat_build(partial(build_from_summary, name), X, seeds)
        if name == "bico" and peers:
            yield "the bico package", False, [build_with_peer(X, peers)]
    for name in METHODS:
        yield name, False, repeat_build(partial(build_by_reduction, name), X, seeds)


def measure_data_set(data: str, X: np.ndarray, seeds: int, peers: Path | None) -> Iterator[list[object]]:
    full_scorer, probes = Scorer(X), cache_on_disk(scoring.find_probe_centers)(X)
    known = {
        objective: [full_scorer.compute_cost(centers, objective) for centers in probes[objective]]
        for objective in POWERS
    }

    def score_coreset(coreset: Any, seed: int) -> Scores:
        ratios = [
            coreset.cost(c) / cost for c, cost in zip(probes["k-median"], known["k-median"], strict=True)
        ]
        costs = {}
        if isinstance(coreset, Coreset):
            own = {objective: coreset.cluster(K, objective, seed=seed) for objective in POWERS}
            costs = {
                objective: full_scorer.compute_cost(own[objective].centers, objective) for objective in POWERS
            }
            ratios.append(own["k-median"].cost / costs["k-median"])
        return Scores(max(max(ratios), 1 / min(ratios)) - 1 if min(ratios) > 0 else np.inf, costs)

    results = [
        (name, deletes, runs, [score_coreset(run.coreset, seed) for seed, run in enumerate(runs)])
        for name, deletes, runs in run_methods(X, seeds, peers)
    ]
    found = [score.costs for *_, scores in results for score in scores if score.costs]
    best = {objective: min(*known[objective], *(costs[objective] for costs in found)) for objective in POWERS}
    for name, deletes, runs, scores in results:
        figures: list[object] = [None] * 6
        if runs:
            excess = [
                format_percent(
                    100 * float(np.mean([score.costs[objective] for score in scores]) / best[objective] - 1)
                )
                for objective in scores[0].costs
            ]
            nbytes = runs[0].nbytes
            figures = [
                round(np.mean([len(run.coreset.weights) for run in runs])),
                format_percent(100 * float(np.mean([score.distortion for score in scores]))),
                *(excess or [None, None]),
                f"{len(X) / min(run.seconds for run in runs) / 1e6:.2f}",
                "all points" if name in METHODS else nbytes and f"{nbytes / 1e6:.2f}",
            ]
        yield [data, name, *figures, "yes" if deletes else "no"]


def measure_tables(options: Options) -> Iterator[Table]:
    if not options.data:
        return
    seeds, rows = 1 if options.quick else SEEDS, list[list[object]]()
    with threadpool_limits(1):
        for data in DATA[-1:] if options.quick else DATA:
            X = models.load_data_set(options.data, data)
            rows += call_with_threads(1, measure_data_set, data, X, seeds, options.peers)
    yield Table("Coreset methods", METHOD.format(seeds=seeds), HEADER, rows)
