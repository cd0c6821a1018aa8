"""Run by the peers' Python: bico_peer.py POINTS.npy OUT.npz SECONDS. It imports nothing of streamproc."""

import sys
import time

import numpy as np
from bico import BICO

BATCH_ROWS = 2_048
MAX_PROJECTIONS = 10  # its default, one for each dimension, is slow on wide data

if __name__ == "__main__":
    X, budget = np.load(sys.argv[1]).astype(np.float64), float(sys.argv[3])
    model = BICO(
        20, summary_size=5_000, n_random_projections=min(X.shape[1], MAX_PROJECTIONS), random_state=0
    )
    start, row_count = time.perf_counter(), 0
    while row_count < len(X) and time.perf_counter() - start < budget:
        model.partial_fit(X[row_count : row_count + BATCH_ROWS])
        row_count = min(row_count + BATCH_ROWS, len(X))
    rate = row_count / (time.perf_counter() - start)
    model.partial_fit()
    np.savez(sys.argv[2], points=model.coreset_points_, weights=model.coreset_weights_, rate=rate)
