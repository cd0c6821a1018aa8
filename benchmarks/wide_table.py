"""The process whose peak memory `benchmarks.memory` reports: python -m benchmarks.wide_table POINTS DIM K

It is a module of its own, so that it imports no peer.
"""

import json
import resource
import sys
import tempfile
import time

import numpy as np

from benchmarks.measuring import generate_mixture
from sketches import SketchTable

BATCH = 10_000


def get_peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def cluster_wide_table(n: int, dim: int, k: int) -> tuple[int, int, int, float]:
    """Return the peak bytes before and after the solves, the coreset's size, and the seconds of the first solve."""
    with (
        tempfile.TemporaryDirectory() as directory,
        SketchTable(dim, path=directory, dtype="float32", max_k=k) as table,
    ):
        for start in range(0, n, BATCH):
            table.upsert(np.arange(start, start + BATCH), generate_mixture(BATCH, dim, start))
        loaded_bytes, start_time = get_peak_bytes(), time.perf_counter()
        result = table.cluster(k, "k-means")
        seconds = time.perf_counter() - start_time
        table.upsert(np.arange(n // 100), generate_mixture(n // 100, dim, n))
        table.cluster(k, "k-means", previous=result)
        return loaded_bytes, get_peak_bytes(), len(table.coreset()), seconds


if __name__ == "__main__":
    print(json.dumps(cluster_wide_table(*map(int, sys.argv[1:]))))
