"""Clustering of embeddings: many centres, refreshes, wide points and labelling, beside faiss and scikit-learn."""

import gzip
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import faiss
import numpy as np
from faiss.contrib.e_means import NumpyEmeans
from sklearn.cluster import KMeans
from threadpoolctl import threadpool_limits

from benchmarks.measuring import Options, Table, generate_mixture, measure_seconds
from benchmarks.sentences import load_sentences
from sketches import Clustering, Coreset, Sketch
from sketches.threads import call_with_threads

FASHION_FILE = Path("/usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz")
SMALL_CHANGE, LARGE_CHANGE = 0.01, 0.41
COST_TOLERANCE = 1.001  # a trainer whose cost is within this factor of ours has equal cost


class Run(NamedTuple):
    """The time of one training, and the k-means cost of its centres on all the points."""

    seconds: float
    cost: float


def measure_tables(options: Options) -> Iterator[Table]:
    k, data_sets = 128 if options.quick else 1024, dict(_load_data_sets(options))
    with threadpool_limits(1):
        tables = call_with_threads(1, _measure_trainings, data_sets, k)
        tables.append(call_with_threads(1, _measure_single_tasks, options.quick))
        tables.append(call_with_threads(1, _measure_prediction, options.quick))
        tables.append(_measure_threads(next(iter(data_sets.items())), k, options.quick))
    yield from tables


def _load_data_sets(options: Options) -> Iterator[tuple[str, np.ndarray]]:
    rows = slice(4000 if options.quick else None)
    if options.data:
        with np.load(options.data / "sift_derived.npz") as arrays:
            yield "sift_derived", arrays["X"][rows].astype(np.float32)
    if FASHION_FILE.exists():
        pixels = np.frombuffer(gzip.decompress(FASHION_FILE.read_bytes()), np.uint8, offset=16)
        yield "Fashion-MNIST", pixels.reshape(-1, 784)[rows].astype(np.float32)
    yield "sentences", load_sentences().vectors[rows]


def _time_call[T](function: Callable[..., T], *args: Any, **kwargs: Any) -> tuple[T, float]:
    start_time = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start_time


def _build_sketch(X: np.ndarray, max_k: int, metric: str = "euclidean") -> Sketch:
    sketch = Sketch(X.shape[1], dtype="float32", max_k=max_k, metric=metric)
    sketch.insert(X, np.arange(len(X)))
    assert sketch.nbytes  # applies the buffered rows
    return sketch


def _train_kmeans(trainer: Any, X: np.ndarray, k: int) -> np.ndarray:
    model = trainer(X.shape[1], k)
    model.train(X)
    return np.asarray(model.centroids)


def _train_e_means(epoch_count: int, X: np.ndarray, k: int) -> np.ndarray:
    return np.asarray(NumpyEmeans(X.shape[1], k, nepochs=epoch_count).train(X)[0])


TRAINERS = {
    "`Kmeans`": partial(_train_kmeans, faiss.Kmeans),
    "`SuperKmeans`": partial(_train_kmeans, faiss.SuperKmeans),
    "e-means": partial(_train_e_means, 5),
    "e-means, 2 epochs": partial(_train_e_means, 2),
}


def _run_trainer(train: Callable[[np.ndarray, int], np.ndarray], X: np.ndarray, k: int) -> Run:
    centers, seconds = _time_call(train, X, k)
    return Run(seconds, _compute_cost(X, centers))


def _run_sketch(
    sketch: Sketch, X: np.ndarray, k: int, previous: Clustering | None = None
) -> tuple[Clustering, Run]:
    result, seconds = _time_call(sketch.cluster, k, "k-means", previous=previous)
    return result, Run(seconds, result.cost if result.exact else _compute_cost(X, result.centers))


def _compute_cost(X: np.ndarray, centers: np.ndarray) -> float:
    return Coreset(X, check_input=False).evaluate(centers, "k-means").cost


def _select_equal_cost_run(runs: dict[str, Run], cost: float) -> str:
    """Return the name of the fastest run that reaches `cost`, or else of the one that comes nearest."""
    max_cost = max(cost * COST_TOLERANCE, min(run.cost for run in runs.values()))
    return min(
        (name for name, run in runs.items() if run.cost <= max_cost), key=lambda name: runs[name].seconds
    )


def _measure_trainings(data_sets: dict[str, np.ndarray], k: int) -> list[Table]:
    warm_up = _build_sketch(generate_mixture(3000, 64), 256)  # compiles the kernels
    for objective in ("k-means", "k-median"):
        warm_up.cluster(256, objective, previous=warm_up.cluster(256, objective))
    cold_rows, summary_rows = [], []
    for name, X in data_sets.items():
        runs = {trainer: _run_trainer(train, X, k) for trainer, train in TRAINERS.items()}
        sketch = _build_sketch(X, k)
        ours = _run_sketch(sketch, X, k)[1]
        reference_cost, peer = runs["`Kmeans`"].cost, _select_equal_cost_run(runs, ours.cost)
        cold_rows.append(
            [
                name,
                *(f"{run.seconds:.2f} s, {run.cost / reference_cost:.4f}" for run in (ours, *runs.values())),
            ]
        )
        median_seconds = _time_call(sketch.cluster, k, "k-median")[1]
        cosine_seconds = _time_call(_build_sketch(X, k, "cosine").cluster, k, "k-means")[1]
        summary_rows.append(
            [
                name,
                f"{runs[peer].seconds / ours.seconds:.1f}× {peer}",
                f"{median_seconds / ours.seconds:.2f}",
                f"{cosine_seconds / ours.seconds:.2f}",
                *_measure_refreshes(X, k, TRAINERS[peer]),
            ]
        )
    shapes = ", ".join(f"{name} {len(X):,} × {X.shape[1]}" for name, X in data_sets.items())
    return [
        Table(
            "Training many centres",
            f"k-means with k = max_k = {k:,} on one thread: {shapes}. Each cell is the time of one run and its cost "
            "on all the points, divided by that of `faiss.Kmeans`; the trainers have their defaults unless stated. "
            "Our time is that of `Sketch.cluster`, with decoding and an exact assignment of the points.",
            ["data", "streamproc", *TRAINERS],
            cold_rows,
        ),
        Table(
            "Other objectives, and refreshes",
            "The peer is the fastest trainer above whose cost is within 0.1% of ours, or else the one with the "
            "lowest cost. A refresh is `cluster(previous=)` on 71% of the points, after some are replaced by those "
            f"that follow in the file: first a random {SMALL_CHANGE:.0%}, then the first {LARGE_CHANGE:.0%}. Its "
            "cost is divided by that of a cold solve on the same points.",
            [
                "data",
                "cold speed ÷ peer",
                "k-median time ÷ k-means",
                "cosine time ÷ k-means",
                f"{SMALL_CHANGE:.0%}: speed ÷ peer, cost",
                f"{LARGE_CHANGE:.0%}: time ÷ cold, cost",
            ],
            summary_rows,
        ),
    ]


def _measure_refreshes(X: np.ndarray, k: int, train: Callable[[np.ndarray, int], np.ndarray]) -> list[str]:
    live_count = int(len(X) / (1 + LARGE_CHANGE))
    live, sketch = np.arange(live_count), _build_sketch(X[:live_count], k)
    result = sketch.cluster(k, "k-means")

    def refresh_clustering(new_live: np.ndarray) -> tuple[Run, Run]:
        nonlocal live, result
        deleted, inserted, live = np.setdiff1d(live, new_live), np.setdiff1d(new_live, live), new_live
        sketch.delete(X[deleted], deleted)
        sketch.insert(X[inserted], inserted)
        assert sketch.nbytes
        result, warm = _run_sketch(sketch, X[live], k, result)
        return warm, _run_sketch(sketch, X[live], k)[1]

    count = int(SMALL_CHANGE * live_count)
    kept = np.sort(np.random.default_rng(0).permutation(live_count)[count:])
    warm, cold = refresh_clustering(np.r_[kept, live_count : live_count + count])
    small = f"{_time_call(train, X[live], k)[1] / warm.seconds:.1f}×, {warm.cost / cold.cost:.4f}"
    warm, cold = refresh_clustering(np.arange(len(X) - live_count, len(X)))
    return [small, f"{warm.seconds / cold.seconds:.2f}, {warm.cost / cold.cost:.4f}"]


def _measure_single_tasks(quick: bool) -> Table:
    rows = []
    mixture = generate_mixture(10_000 if quick else 300_000, 384)
    for name, X in (("sentences", load_sentences().vectors[: len(mixture)]), ("50 Gaussian groups", mixture)):
        sketch, train = _build_sketch(X, 20), partial(TRAINERS["`Kmeans`"], X, 20)
        cost_ratio = _compute_cost(X, sketch.cluster(20, "k-means").centers) / _compute_cost(X, train())
        seconds, peer_seconds = (
            measure_seconds(partial(sketch.cluster, 20, "k-means")),
            measure_seconds(train),
        )
        rows.append([f"k = 20, {name}, {len(X):,} × 384", seconds, peer_seconds, f"{cost_ratio:.4f}"])
    X = np.random.default_rng(0).standard_normal((3000 if quick else 32_000, 256), np.float32)
    Coreset(X[:3000]).isolated(5)
    seconds, peer_seconds = _time_call(Coreset(X).isolated, 5)[1], _time_call(faiss.knn, X, X, 2)[1]
    rows.append([f"`isolated(5)`, one Gaussian, {len(X):,} × 256", seconds, peer_seconds, None])
    return Table(
        "Few centres, and isolated points",
        "One thread. Cold k-means is `Sketch.cluster` with decoding, beside `faiss.Kmeans`, which fits a sample of "
        "256 points a centre; costs are on all the points. `isolated` is beside faiss's exact search for neighbours.",
        ["task", "seconds", "faiss, seconds", "cost ÷ faiss"],
        rows,
    )


def _measure_prediction(quick: bool) -> Table:
    cases, rows = [(dtype, k) for dtype in ("float32", "float64") for k in (5, 20, 256)], []
    for dim in (2, 24, 100, 384):
        points, ratios = generate_mixture((200_000 if quick else 20_000_000) // (dim + 38), dim), []
        for dtype, k in cases:
            X = points.astype(dtype)
            model = KMeans(k, init="random", n_init=1, max_iter=3, random_state=0).fit(X[:3000])
            result = Coreset(X[:k]).evaluate(model.cluster_centers_)
            seconds = measure_seconds(partial(result.predict, X))
            ratios.append(f"{measure_seconds(partial(model.predict, X)) / seconds:.2f}")
        rows.append([dim, *ratios])
    return Table(
        "Labelling",
        "The speed of `predict` divided by that of scikit-learn's `KMeans.predict`, with the same centres, on one "
        "thread. The points are from 50 Gaussian groups. Each time is the median of three calls.",
        ["d", *(f"{dtype}, k = {k}" for dtype, k in cases)],
        rows,
    )


def _measure_threads(data_set: tuple[str, np.ndarray], k: int, quick: bool) -> Table:
    name, X = data_set
    narrow, wide = (generate_mixture(10_000 if quick else 300_000, dim) for dim in (16, 384))
    sketch, narrow_sketch, wide_sketch = (
        _build_sketch(X, k),
        _build_sketch(narrow, 20),
        _build_sketch(wide, 20),
    )
    tasks: dict[str, Callable[[], np.ndarray]] = {
        f"`cluster({k})`, {name}": lambda: sketch.cluster(k, "k-means").centers,
        "`cluster(20)`, d = 16": lambda: narrow_sketch.cluster(20).centers,
        "`cluster(20)`, d = 384": lambda: wide_sketch.cluster(20).centers,
        "`predict`, k = 20, d = 16": partial(narrow_sketch.cluster(20).predict, np.tile(narrow, (10, 1))),
        "`predict`, k = 20, d = 384": partial(wide_sketch.cluster(20).predict, wide),
    }
    rows = []
    for label, task in tasks.items():
        (expected, seconds), (actual, parallel_seconds) = (
            _time_call(call_with_threads, threads, task) for threads in (1, 2)
        )
        is_identical = "yes" if np.array_equal(actual, expected) else "no"
        rows.append([label, seconds, parallel_seconds, f"{seconds / parallel_seconds:.2f}×", is_identical])
    return Table(
        "Solving and labelling on two threads",
        "The seconds of one call. `cluster` includes decoding. Points without a name are from 50 Gaussian groups.",
        ["call", "one thread", "two threads", "speed-up", "identical results"],
        rows,
    )
