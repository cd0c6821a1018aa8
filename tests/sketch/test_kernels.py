"""Kernels against plain references."""

import os
import subprocess
import sys

import numpy as np
from scipy.stats import chisquare

from sketches.dynamic import items
from sketches.dynamic import kset as field
from sketches.dynamic.encoding import encode_coordinates
from sketches.dynamic.grid import compute_bucket_indices
from sketches.dynamic.kset import KSet
from sketches.dynamic.peeling import peel_kset
from sketches.dynamic.settings import Settings

PRIME = int(field.PRIME)


def build_items(X, settings, counts=1):
    tags, counts = np.arange(1, len(X) + 1, dtype=np.uint64), np.broadcast_to(counts, len(X)).copy()
    return items.group_by_stratum(encode_coordinates(X, settings), tags, counts, settings)


def test_kset_recovers_any_signed_count():
    rng, settings = np.random.default_rng(0), Settings(3)
    counts = rng.choice([1, -1, 2, 1024, -(2**40), 2**61 + 1], 2_000)
    inserted = np.concatenate(list(build_items(rng.normal(size=(2_000, 3)), settings, counts).values()))
    kset = KSet(settings)
    kset.add_items(inserted, compute_bucket_indices(inserted, settings))
    assert sum(kset.get_table(32)[:, items.HASH].tolist()) % PRIME == (
        sum(
            h * m
            for h, m in zip(
                inserted[:, items.HASH].tolist(), items.get_counts(inserted).tolist(), strict=True
            )
        )
        % PRIME
    )
    peeled = peel_kset(kset)
    assert peeled.is_complete
    np.testing.assert_array_equal(items.sort_items(peeled.items), items.sort_items(inserted))


def test_stratum_sizes_halve_on_a_regular_lattice():
    X = np.stack(np.meshgrid(np.arange(512), np.arange(512)), axis=-1).reshape(-1, 2)
    strata = build_items(X, Settings(2, "uint16"))
    sizes = [len(strata[number]) for number in range(10)]
    expected = len(X) / 2 ** np.array([*range(1, 11), 10])
    assert chisquare([*sizes, len(X) - sum(sizes)], expected).pvalue > 0.001


def test_close_points_share_only_coarse_cells():
    settings = Settings(2, "float32")
    pair = np.concatenate(list(build_items(np.array([[1000, 1000], [1000.5, 1000]]), settings).values()))
    a, b = compute_bucket_indices(pair, settings).counters[:, :10]
    assert (a[:3] == b[:3]).all()
    assert (a[-2:] != b[-2:]).all()


def test_bytes_do_not_depend_on_the_processor():
    program = """
import hashlib, numpy as np
from sketches import Sketch
X = np.random.default_rng(0).standard_cauchy((30_000, 5))
for dtype in ("float32", "float64"):
    sketch = Sketch(5, dtype=dtype)
    sketch.insert(X)
    print(hashlib.sha256(sketch.to_bytes()).hexdigest())
"""
    native, generic = (
        subprocess.check_output([sys.executable, "-c", program], env=os.environ | target)
        for target in ({}, {"NUMBA_CPU_NAME": "generic"})
    )
    assert native == generic
