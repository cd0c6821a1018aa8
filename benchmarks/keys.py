"""One clustering for each key: solving beside a loop of scikit-learn's KMeans, ingestion, memory and refreshes."""

import tracemalloc
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
from sklearn.cluster import KMeans
from threadpoolctl import threadpool_limits

from benchmarks.keyed_checkpoints import measure_checkpoints
from benchmarks.measuring import Options, Table, measure_seconds
from sketches import KeyedSketch, Sketch

K = 8
MEDIAN_SIZE = 400
BATCH_ROWS = 20_000


def generate_keyed_points(key_count: int, dim: int) -> tuple[np.ndarray, np.ndarray]:
    """Return shuffled points and their key indices. Each key is a mixture of 12 overlapping Gaussian groups."""
    rng = np.random.default_rng([key_count, dim])
    sizes = np.maximum(rng.lognormal(np.log(MEDIAN_SIZE), 1, key_count).astype(int), 2 * K)
    indices = rng.permutation(np.repeat(np.arange(key_count), sizes))
    centers = rng.normal(0, 4, (key_count, 12, dim))[indices, rng.integers(12, size=len(indices))]
    return centers + rng.standard_normal(centers.shape), indices


def format_keys(indices: np.ndarray) -> pa.Array:
    return pa.array([f"tenant-{index}" for index in range(indices.max() + 1)]).take(indices)


def fit_each_key(point_sets: list[np.ndarray]) -> float:
    return sum(KMeans(K, random_state=0).fit(points).inertia_ for points in point_sets)


def measure_solves(key_count: int, dim: int) -> Iterator[list[object]]:
    X, indices = generate_keyed_points(key_count, dim)
    keys, keyed, previous = format_keys(indices), KeyedSketch(dim), None
    keyed.insert(X, keys=keys)
    order = np.argsort(indices, kind="stable")
    key_rows = np.split(order, np.flatnonzero(np.diff(indices[order])) + 1)
    for phase in ("cold", "refresh"):
        if previous is not None:
            moved = np.concatenate([rows[: -(-len(rows) // 100)] for rows in key_rows])
            keyed.delete(X[moved], keys=keys.take(moved))
            X[moved] += np.random.default_rng(0).normal(0, 2, (len(moved), dim))
            keyed.insert(X[moved], keys=keys.take(moved))
        fit_peer = partial(fit_each_key, [X[rows] for rows in key_rows])
        solve = partial(keyed.cluster, K, "k-means", previous=previous)
        with threadpool_limits(1):
            peer_cost, previous = fit_peer(), solve(threads=1)
            peer_seconds, seconds = measure_seconds(fit_peer), measure_seconds(partial(solve, threads=1))
        cost_ratio = sum(result.cost for result in previous.values()) / peer_cost
        timings = [f"{value:.2f}" for value in (peer_seconds, seconds, peer_seconds / seconds)]
        yield [dim, phase, *timings, f"{cost_ratio:.3f}", f"{measure_seconds(solve):.2f}"]


def ingest_batches(X: np.ndarray, ids: np.ndarray, keys: pa.Array | None) -> Sketch | KeyedSketch:
    sketch = (Sketch if keys is None else KeyedSketch)(X.shape[1])
    for start in range(0, len(X), BATCH_ROWS):
        rows = slice(start, start + BATCH_ROWS)
        sketch.insert(X[rows], ids[rows], **({} if keys is None else {"keys": keys[rows]}))
    assert sketch.nbytes  # applies the buffered rows
    return sketch


def measure_scale(key_count: int) -> Iterator[list[object]]:
    X, indices = generate_keyed_points(key_count, 2)
    keys, rng = format_keys(indices), np.random.default_rng(0)
    ingest_batches(X[:100_000], np.arange(100_000), None)  # loads the kernels
    for order, ids in (("ascending", np.arange(len(X))), ("random", rng.permutation(len(X)))):
        unkeyed_rate, keyed_rate = (
            len(X) / measure_seconds(partial(ingest_batches, X, ids, column)) / 1e6 for column in (None, keys)
        )
        yield [f"ingestion, {order} ids, M rows/s", f"{keyed_rate:.1f}", f"{unkeyed_rate:.1f} without keys"]
    tracemalloc.start()
    keyed = ingest_batches(X, ids, keys)
    retained_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    yield ["memory with ids, MB", f"{retained_bytes / 1e6:.0f}", f"{X.nbytes / 1e6:.0f} for the points alone"]

    previous = keyed.cluster(K, "k-means")
    seconds = []
    for changed_keys in (keyed.keys()[::100], keyed.keys()):
        keyed.insert(rng.normal(size=(len(changed_keys), 2)), keys=changed_keys)
        seconds.append(measure_seconds(partial(keyed.cluster, K, "k-means", previous=previous)))
    yield ["refresh after 1% of the keys changed, s", f"{seconds[0]:.3f}", f"{seconds[1]:.3f} after all did"]
    full, delta = measure_checkpoints(keyed)
    yield [
        "checkpoint after 1% of the keys changed, s",
        f"{delta.seconds:.4f}",
        f"{full.seconds:.4f} in full",
    ]


def measure_tables(options: Options) -> Iterator[Table]:
    solved_key_count, key_count = (40, 300) if options.quick else (1_000, 10_000)
    yield Table(
        f"Solving {solved_key_count:,} keys",
        f"k-means with k = {K}, beside a loop of scikit-learn's `KMeans` at its defaults, on one thread. Key sizes "
        f"are log-normal with median {MEDIAN_SIZE} and shape 1, and each key has 12 Gaussian groups. The refresh "
        "follows a move of 1% of each key's points.",
        ["d", "solve", "scikit-learn, s", "streamproc, s", "speedup", "cost ratio", "all cores, s"],
        [row for dim in (2, 8) for row in measure_solves(solved_key_count, dim)],
    )
    yield Table(
        f"Maintaining {key_count:,} keys",
        f"The same keys in 2 dimensions, shuffled, in batches of {BATCH_ROWS:,} rows with text keys in an Arrow "
        "array. Memory is what `tracemalloc` reports after ingestion.",
        ["measure", "with keys", "reference"],
        list(measure_scale(key_count)),
    )
