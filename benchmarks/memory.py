"""The sketch's size as the data grows, and where the data is small or wide."""

import json
import subprocess
import sys
from collections.abc import Iterator

import faiss
import numpy as np

from benchmarks.measuring import Options, Table, generate_mixture
from benchmarks.models import apply_in_batches, build_sketch, iterate_batches, load_data_set
from sketches import Sketch

MB = 1e6
SHAPES = (
    (1_000, 2),
    (100_000, 2),
    (10_000, 16),
    (100_000, 16),
    (10_000, 128),
    (100_000, 128),
    (32_000, 256),
    (1_000, 1_024),
    (20_000, 1_024),
)
BREAK_EVEN_SETTINGS = (
    (2, 20, False),
    (16, 20, False),
    (128, 20, False),
    (128, 256, False),
    (128, 1_024, True),
)


def measure_growth(options: Options) -> Table:
    step = 10_000 if options.quick else 1_000_000
    block, sketch, rng = generate_mixture(step, 16), Sketch(16, dtype="float32"), np.random.default_rng(0)
    sizes = []
    for blocks in range(1, 101):
        shift = rng.normal(0, 0.1, 16).astype(np.float32)
        apply_in_batches(sketch, block + shift, np.arange(len(sketch), len(sketch) + step))
        if blocks in (1, 10, 100):
            sizes.append(
                [len(sketch), blocks * block.nbytes / MB, sketch.nbytes / MB, len(sketch.to_bytes()) / MB]
            )
    return Table(
        "Growth",
        "MB, for d = 16 in float32 with ids. One block of generated points is inserted a hundred times, each time "
        "with fresh ids and a small shift. The size in memory is `sketch.nbytes`.",
        ["points", "data", "in memory", "saved", "in memory ÷ the row above"],
        [[*row, row[2] / sizes[index - 1][2] if index else None] for index, row in enumerate(sizes)],
    )


def measure_small_and_wide(options: Options) -> Table:
    rows = []
    for n, dim in SHAPES[::4] if options.quick else SHAPES:
        X = generate_mixture(n, dim)
        both = [build_sketch(X, np.arange(n)), build_sketch(X, None)]
        sizes = [size / MB for sketch in both for size in (sketch.nbytes, len(sketch.to_bytes()))]
        allowance = 1.5 * X.nbytes / MB + 8
        rows.append([n, dim, X.nbytes / MB, *sizes, max(sizes) / allowance])
    return Table(
        "Small and wide data",
        "MB, in float32. The allowance is 1.5 times the coordinates' bytes, plus 8 MB.",
        [
            "points",
            "d",
            "data",
            "in memory",
            "saved",
            "in memory, no ids",
            "saved, no ids",
            "largest ÷ allowance",
        ],
        rows,
    )


def measure_break_even(options: Options) -> Table:
    rows = []
    for dim, max_k, compact in BREAK_EVEN_SETTINGS[1:3] if options.quick else BREAK_EVEN_SETTINGS:
        sketch, break_even, share = Sketch(dim, dtype="float32", max_k=max_k, compact=compact), 0, 1.0
        while share > 0.5:
            count = len(sketch) // 10 + 1_000
            apply_in_batches(
                sketch, generate_mixture(count, dim, len(sketch)), np.arange(count) + len(sketch)
            )
            share = sketch.nbytes / (4 * dim * len(sketch))
            break_even = 0 if share >= 1 else break_even or len(sketch)
        rows.append([dim, max_k, "yes" if compact else "no", break_even, len(sketch)])
    return Table(
        "When a sketch is smaller than its data",
        "The number of points from which `sketch.nbytes` is below the coordinates' bytes, and below half of them, in "
        "float32 with ids. The points are generated, and their number grows in steps of a tenth.",
        ["d", "`max_k`", "`compact`", "smaller from", "half from"],
        rows,
    )


def compute_kmeans_cost(X: np.ndarray, centers: np.ndarray) -> float:
    return sum(
        faiss.knn(X[part], centers.astype(np.float32), 1)[0].sum(dtype=float)
        for part in iterate_batches(len(X))
    )


def measure_compact_sketch(name: str, X: np.ndarray, k: int) -> list[object]:
    sketch = Sketch(X.shape[1], dtype="float32", max_k=k, compact=True)
    sketch_bytes = apply_in_batches(sketch, X, np.arange(len(X))).nbytes
    coreset, peer = sketch.coreset(), faiss.Kmeans(X.shape[1], k)
    peer.train(X)
    cost, peer_cost = (
        compute_kmeans_cost(X, centers) for centers in (coreset.cluster(k, "k-means").centers, peer.centroids)
    )
    return [
        name,
        *X.shape,
        k,
        X.nbytes / MB,
        sketch_bytes / MB,
        sketch_bytes / X.nbytes,
        len(coreset),
        cost / peer_cost,
    ]


def measure_compact(options: Options) -> Table:
    n, k = (125_000, 64) if options.quick else (2_000_000, 1_024)
    rows = [measure_compact_sketch("generated", generate_mixture(n, 128), k)]
    if options.data:
        X = load_data_set(options.data, "sift_derived")
        rows.append(measure_compact_sketch("`sift_derived`", X, round(len(X) * k / n)))
    return Table(
        "Compact sketches",
        'MB, for `Sketch(dim, dtype="float32", max_k=k, compact=True)` with ids. The cost is the k-means cost on all '
        "the points, against `faiss.Kmeans` with its defaults. Both data sets have as many points for each centre.",
        ["data set", "points", "d", "k", "data", "in memory", "÷ data", "coreset", "cost ÷ faiss"],
        rows,
    )


def measure_wide_table(options: Options) -> Table:
    def run_process(*arguments: int) -> list[float]:
        command = [sys.executable, "-m", "benchmarks.wide_table", *map(str, arguments)]
        return list(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))

    n, dim, k = (20_000, 384, 256) if options.quick else (2_000_000, 384, 1_024)
    if not options.quick:
        run_process(200_000, dim, k)  # compiles the kernels, which takes memory too
    loaded_bytes, peak_bytes, coreset_size, seconds = run_process(n, dim, k)
    data_bytes = 4 * n * dim
    return Table(
        "A wide table",
        "MB, the peak resident memory of a process with Python and its libraries. It fills a `SketchTable(dim, "
        'dtype="float32", max_k=k)` with generated points, solves k-means, replaces 1% of the points and solves again.',
        ["points", "d", "k", "data", "peak before solving", "peak", "÷ data", "coreset", "first solve, s"],
        [
            [
                n,
                dim,
                k,
                data_bytes / MB,
                loaded_bytes / MB,
                peak_bytes / MB,
                peak_bytes / data_bytes,
                coreset_size,
                seconds,
            ]
        ],
    )


def measure_tables(options: Options) -> Iterator[Table]:
    yield measure_wide_table(options)  # first, because a new process inherits its parent's peak memory
    yield measure_compact(options)
    yield measure_growth(options)
    yield measure_break_even(options)
    yield measure_small_and_wide(options)
