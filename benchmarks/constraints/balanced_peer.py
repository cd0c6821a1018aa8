"""Runs k-means-constrained or fair-kmeans in the peers' environment: INPUT.npz OUTPUT.npz."""

import sys
import time

import numpy as np

if __name__ == "__main__":
    inputs = np.load(sys.argv[1])
    X, k = inputs["X"], int(inputs["k"])
    if "groups" in inputs:
        from fair_kmeans import FairKMeans

        model, options = FairKMeans(k, random_state=0), {"color": inputs["groups"].astype(np.int32)}
        options["sample_weight"] = np.ones(len(X), np.int32)
    else:
        from k_means_constrained import KMeansConstrained

        min_size, max_size = inputs["bounds"].tolist()
        model, options = KMeansConstrained(k, min_size, max_size, random_state=0), {}
    start_time = time.process_time()
    model.fit(X, **options)
    seconds = time.process_time() - start_time
    np.savez(sys.argv[2], cost=((X - model.cluster_centers_[model.labels_]) ** 2).sum(), seconds=seconds)
