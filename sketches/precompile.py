"""Compiles the kernels of insertion, decoding and solving in low dimension, on several cores.

numba compiles one kernel at a time in a process, so child processes compile the solvers into the disk cache while
this process compiles the sketch. Each job compiles its kernels by running a small example.
"""

import subprocess
import sys
from contextlib import ExitStack
from typing import Any

import numpy as np

from sketches.clustering.center_step import update_centers
from sketches.coresets.coreset import Coreset
from sketches.sketch import Sketch
from sketches.threads import get_thread_count

_POINT_COUNT = 60_000  # enough to fill a sketch's tables


def _generate_points(count: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=(count, 2))


def _compile_sketch() -> None:
    sketch = Sketch(2)
    sketch.insert(_generate_points(_POINT_COUNT), np.arange(_POINT_COUNT))
    sketch.coreset()


def _compile_small_solver() -> None:
    points = _generate_points(1_000)
    Coreset(points + 0.05).cluster(5, previous=Coreset(points).cluster(5))


def _compile_general_solver() -> None:
    Coreset(_generate_points(1_000)).cluster(5, effort=2)


_SOLVER_JOBS = (_compile_small_solver, _compile_general_solver)


def _has_empty_cache(kernel: Any) -> bool:
    """Return whether `kernel` has a disk cache that holds no machine code yet."""
    cache_file = getattr(getattr(kernel, "_cache", None), "_cache_file", None)
    return cache_file is not None and not cache_file._load_index()


def precompile_kernels() -> None:
    """Compile the kernels, unless they are cached. Whatever a failed child omits is compiled on first use."""
    if not _has_empty_cache(update_centers):
        return
    child_count = min(get_thread_count() - 1, len(_SOLVER_JOBS))
    with ExitStack() as stack:
        children = []
        for index in range(child_count):
            # -P: a file in the working directory must not shadow a module.
            command = [sys.executable, "-P", "-m", __name__, str(index)]
            children.append(stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL)))
            stack.callback(children[-1].terminate)
        for compile_job in (_compile_sketch, *_SOLVER_JOBS[child_count:]):
            compile_job()
        for child in children:
            child.wait()


if __name__ == "__main__":
    _SOLVER_JOBS[int(sys.argv[1])]()
