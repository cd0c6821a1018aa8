"""streamproc and the streaming peers, each called as its users would call it."""

import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from betula_cluster import Betula
from sklearn.cluster import MiniBatchKMeans

from sketches import Sketch

K = 20
BATCH = 65_536


def iterate_batches(n: int, size: int = BATCH) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, n, size))


def apply_in_batches(sketch: Sketch, X: np.ndarray, ids: np.ndarray | None, delete: bool = False) -> Sketch:
    apply_change = sketch.delete if delete else sketch.insert
    for part in iterate_batches(len(X)):
        apply_change(X[part], None if ids is None else ids[part])
    _ = sketch.nbytes  # applies any buffered rows
    return sketch


def build_sketch(X: np.ndarray, ids: np.ndarray | None, seed: int = 0) -> Sketch:
    return apply_in_batches(Sketch(X.shape[1], dtype="float32", seed=seed, threads=1), X, ids)


def fit_betula(X: np.ndarray) -> Betula:
    tree = Betula(n_clusters=K, feature="spherical", method="kmeans", max_leaves=5_000)
    for part in iterate_batches(len(X)):
        tree.partial_fit(X[part])
    return tree


def fit_minibatch(X: np.ndarray, seed: int = 0, size: int = BATCH) -> MiniBatchKMeans:
    # It seeds from at most init_size points, and labelling each batch afterwards would double its work.
    model = MiniBatchKMeans(K, compute_labels=False, random_state=seed)
    for part in iterate_batches(len(X), size):
        model.partial_fit(X[part])
    return model


def run_bico(X: np.ndarray, python: Path, time_limit: float = np.inf) -> dict[str, np.ndarray]:
    """Its summary's `points` and `weights`, and its `rate`. It stops reading after `time_limit` seconds."""
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, "points.npy"), Path(directory, "summary.npz")
        np.save(input_path, X)
        # -P: the modules in the script's directory must not shadow the peers' modules.
        script = Path(__file__).with_name("bico_peer.py")
        subprocess.run(
            [python, "-P", script, input_path, output_path, str(time_limit)], check=True, timeout=600
        )
        with np.load(output_path) as summary:
            return dict(summary)


def load_data_set(directory: Path, name: str) -> np.ndarray:
    return np.ascontiguousarray(np.load(directory / f"{name}.npz")["X"], np.float32)
