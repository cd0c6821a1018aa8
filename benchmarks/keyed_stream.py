"""Accuracy and change events of a keyed stream on a real broker, with GeoNames places keyed by country.

    python -m benchmarks.keyed_stream --data geonames.npz

The places arrive in random order, in batches that each get their own clusterings, so the final ones are warm
starts. Costs are Euclidean in degrees and are recomputed from the published centres. The exit status is 1 if a key
exceeds the offline cost by over 1%, or if a surge does not show as a change event of its key alone.
"""

import argparse
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.cluster import kmeans_plusplus

from benchmarks.chaos.cluster import Broker
from sketches import Coreset
from streamproc.client import Client, Clustering

K = 8
BATCH_COUNT = 4
MAX_EXCESS = 0.01
OFFLINE_EFFORT = 10
OFFLINE_RESTARTS, OFFLINE_ITERATIONS = 10, 50
SURGE_POINTS = 1000
QUICK_KEY_STRIDE = 10
TIMEOUT_SECONDS = 600


def compute_cost(X: np.ndarray, centers: np.ndarray) -> float:
    return float(cdist(X, centers).min(axis=1).sum())


def run_weiszfeld(X: np.ndarray, seed: int) -> np.ndarray:
    """Return k-median centres from k-means++ seeding and alternating Weiszfeld steps, without the library."""
    centers, _ = kmeans_plusplus(X, min(K, len(X)), random_state=seed)
    for _ in range(OFFLINE_ITERATIONS):
        distances = cdist(X, centers)
        labels, weights = distances.argmin(axis=1), 1 / np.maximum(distances.min(axis=1), 1e-3)
        totals = np.bincount(labels, weights, len(centers))
        sums = np.column_stack([np.bincount(labels, weights * column, len(centers)) for column in X.T])
        centers[totals > 0] = sums[totals > 0] / totals[totals > 0, None]
    return centers


def compute_offline_cost(X: np.ndarray) -> float:
    """Return the lowest cost of the independent restarts and of a long search of the library on all points."""
    solutions = [run_weiszfeld(X, seed) for seed in range(OFFLINE_RESTARTS)]
    solutions.append(Coreset(X).cluster(K, seed=1, effort=OFFLINE_EFFORT).centers)
    return min(compute_cost(X, centers) for centers in solutions)


def get_centers(record: Clustering) -> np.ndarray:
    return np.array([cluster.center for cluster in record.clusters])


@contextmanager
def open_keyed_stream(
    address: str | None,
) -> Iterator[tuple[Client, Callable[[Counter[str]], dict[str, Clustering]]]]:
    """Run a worker, and yield its client and a function that waits for clusterings with given point counts."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if address is None:
            broker = Broker(directory)
            stack.callback(broker.stop)
            broker.start()
            address = broker.address
        (config_path := directory / "streamproc.toml").write_text(
            f'name = "places-{uuid.uuid4().hex[:8]}"\nkey_by = "country"\n[points]\ncolumns = ["x", "y"]\n'
            f'[clustering]\nk = {K}\nevery = "1s"\n[kafka]\n"bootstrap.servers" = "{address}"\n'
            '[web]\nport = 0\n[log]\nlevel = "warning"\n'
        )
        client = stack.enter_context(Client(config_path))
        client.create_missing_topics()
        worker = subprocess.Popen([sys.executable, "-m", "streamproc", "worker"], cwd=directory)
        stack.callback(worker.wait)
        stack.callback(worker.kill)

        def wait_for_counts(expected_counts: Counter[str]) -> dict[str, Clustering]:
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while worker.poll() is None and time.monotonic() < deadline:
                records = client.latest_by_key()
                if {key: record.points for key, record in records.items()} == expected_counts:
                    return records
                time.sleep(1)
            raise RuntimeError(f"the worker exited, or did not publish every key in {TIMEOUT_SECONDS} s")

        yield client, wait_for_counts


def report_costs(X: np.ndarray, keys: np.ndarray, records: dict[str, Clustering]) -> bool:
    excesses = {}
    for key, record in records.items():
        points = X[keys == key]
        cost, offline_cost = compute_cost(points, get_centers(record)), compute_offline_cost(points)
        # A key with at most K places costs 0, apart from the rounding of its coordinates in the sketch.
        excesses[key] = 0.0 if cost < 1e-4 * len(points) else cost / offline_cost - 1
    worst_keys = sorted(excesses, key=excesses.__getitem__, reverse=True)
    failed_count = sum(excess > MAX_EXCESS for excess in excesses.values())
    print(f"{len(X):,} places, {len(records)} keys, k = {K}")
    print(
        f"Excess over the offline cost: mean {np.mean(list(excesses.values())):.3%}; {failed_count} keys above 1%"
    )
    print(
        "Highest:",
        ", ".join(f"{key} {excesses[key]:.2%} ({records[key].points:,} places)" for key in worst_keys[:8]),
    )
    return not failed_count


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="geonames.npz, or its directory")
    parser.add_argument("--broker", help="the address of a running broker; by default one is started")
    parser.add_argument("--quick", action="store_true", help=f"use one country in {QUICK_KEY_STRIDE}")
    arguments = parser.parse_args()
    with closing(
        np.load(arguments.data / "geonames.npz" if arguments.data.is_dir() else arguments.data)
    ) as data:
        X, groups, group_names = data["X"], data["group"], data["group_names"].astype(str)
    rng = np.random.default_rng(0)
    rows = rng.permutation(np.flatnonzero(groups % (QUICK_KEY_STRIDE if arguments.quick else 1) == 0))
    X, keys = X[rows], group_names[groups[rows]]

    counts: Counter[str] = Counter()
    with open_keyed_stream(arguments.broker) as (client, wait_for_counts):
        for batch in np.array_split(np.arange(len(X)), BATCH_COUNT):
            client.insert(X[batch], batch, keys=keys[batch])
            counts.update(keys[batch].tolist())
            records = wait_for_counts(counts)

        # The surge is at the worst served place of the country whose size is nearest to that of the surge.
        surge_key = min(sorted(counts), key=lambda key: abs(counts[key] - SURGE_POINTS))
        points = X[keys == surge_key]
        location = points[cdist(points, get_centers(records[surge_key])).min(axis=1).argmax()]
        surge = location + rng.normal(0, 0.01, (SURGE_POINTS, 2))
        client.insert(surge, len(X) + np.arange(SURGE_POINTS), keys=surge_key)
        after_surge = wait_for_counts(counts + Counter({surge_key: SURGE_POINTS}))
        with closing(client.subscribe(from_start=True, key=surge_key)) as history:
            changes = []
            for record in history:
                changes += record.changes if record.sequence > records[surge_key].sequence else []
                if record.sequence == after_surge[surge_key].sequence:
                    break

    is_accurate = report_costs(X, keys, records)
    published_keys = [key for key, record in after_surge.items() if record.sequence != records[key].sequence]
    print(
        f"Surge of {SURGE_POINTS:,} points in {surge_key}: keys published {published_keys}, changes {changes}"
    )
    return 0 if is_accurate and changes and published_keys == [surge_key] else 1


if __name__ == "__main__":
    sys.exit(main())
