"""The options, result tables, generated data and timer that all benchmarks share."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Options(NamedTuple):
    data: Path | None  # a directory of real data sets; without it, tables that need them are left out
    # The Python of an environment with the peers whose requirements conflict with streamproc's.
    peers: Path | None
    quick: bool  # small sizes, only to see that everything runs


class Table(NamedTuple):
    title: str
    method: str  # what was measured and how, in up to three sentences
    header: list[str]
    rows: list[list[object]]


def generate_mixture(n: int, dim: int, seed: int = 0) -> np.ndarray:
    """Return `n` float32 points from fifty Gaussian groups."""
    rng = np.random.default_rng([dim, seed])
    X = rng.standard_normal((n, dim), np.float32)
    X += np.random.default_rng(dim).normal(0, 5, (50, dim)).astype(np.float32)[rng.integers(50, size=n)]
    return X


def measure_seconds(run: Callable[[], object], repeats: int = 3) -> float:
    """Return the median wall time of `repeats` calls of `run`."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return float(np.median(times))
