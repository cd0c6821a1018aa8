"""Insertion and deletion beside the streaming peers, and the effect of options, threads and batch size."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from river.cluster import STREAMKMeans
from threadpoolctl import threadpool_limits

from benchmarks import models
from benchmarks.measuring import Options, Table, generate_mixture, measure_seconds
from benchmarks.models import BATCH, K, apply_in_batches, build_sketch
from sketches import Sketch
from sketches.adapters.river import SketchClusterer
from sketches.threads import call_with_threads, get_thread_count

SIZES = {2: 2_000_000, 6: 1_500_000, 16: 1_000_000, 128: 250_000}
SINGLE_CALL_SIZES = {
    3: (100_000, 3_000_000),
    24: (50_000, 1_000_000),
    100: (20_000, 400_000),
}  # small and large
OPTION_DIMS, OPTION_SIZES = (2, 10), (100_000, 2_000_000)
SMALL_BATCH = 100
REAL = ("flights", "sift_derived")
REPEATS = 3
# Its default chunk of 10 would spend most of the time merging centres.
RIVER_POINTS, RIVER_CHUNK = (
    3_000,
    1_000,
)
BICO_SECONDS = 1.5
STREAMPROC_TRIALS = ("insert", "delete", "insert, no ids", "delete, no ids")
PEERS = ("betula", "bico", "River", "MiniBatchKMeans")

Trial = tuple[int, Callable[[], object]]  # how many points a call handles, and the call


def measure_rates(trials: dict[str, Trial], repeats: int) -> dict[str, float]:
    """Median points a second. The trials are interleaved, so that noise affects them equally."""
    rounds = [[n / measure_seconds(run, 1) for n, run in trials.values()] for _ in range(repeats)]
    return dict(zip(trials, np.median(rounds, axis=0), strict=True))


def to_dicts(X: np.ndarray) -> list[dict[int, float]]:
    return [dict(enumerate(row)) for row in X.tolist()]


def learn_samples(model: Any, samples: list[dict[int, float]]) -> None:
    for sample in samples:
        model.learn_one(sample)


def create_river_trial(X: np.ndarray) -> Trial:
    samples = to_dicts(X[:RIVER_POINTS])
    return len(samples), lambda: learn_samples(STREAMKMeans(RIVER_CHUNK, K, seed=0), samples)


def create_batch_trials(X: np.ndarray) -> dict[str, Trial]:
    filled: list[Sketch] = []  # each deletion empties the sketch that the insertion before it made
    ids = np.arange(len(X))
    runs = {
        "insert": lambda: filled.append(build_sketch(X, ids)),
        "delete": lambda: apply_in_batches(filled.pop(), X, ids, delete=True),
        "betula": lambda: models.fit_betula(X),
        "insert, no ids": lambda: filled.append(build_sketch(X, None)),
        "delete, no ids": lambda: apply_in_batches(filled.pop(), X, None, delete=True),
        "MiniBatchKMeans": lambda: models.fit_minibatch(X),
    }
    return {name: (len(X), run) for name, run in runs.items()} | {"River": create_river_trial(X)}


def generate_inputs(options: Options) -> Iterator[tuple[str, np.ndarray]]:
    for dim, n in SIZES.items():
        yield "generated", generate_mixture(n // 40 if options.quick else n, dim)
    if options.data:
        for name in REAL:
            yield name, models.load_data_set(options.data, name)[: BATCH if options.quick else None]


def measure_batches(options: Options, repeats: int) -> Iterator[Table]:
    measured, ratios = [], []
    for name, X in generate_inputs(options):
        measure_rates(create_batch_trials(X[: BATCH // 4]), 1)  # loads or compiles the kernels
        rate = measure_rates(create_batch_trials(X), repeats)
        if options.peers:
            rate["bico"] = float(models.run_bico(X, options.peers, BICO_SECONDS / REPEATS * repeats)["rate"])
        with_ids, without = (
            min(rate[each] for each in pair) for pair in (STREAMPROC_TRIALS[:2], STREAMPROC_TRIALS[2:])
        )
        millions = [rate[each] / 1e6 if each in rate else None for each in STREAMPROC_TRIALS + PEERS]
        times = [with_ids / rate[each] if each in rate else None for each in PEERS]
        measured.append([name, X.shape[1], len(X), *millions])
        ratios.append([name, X.shape[1], *times, without / rate["betula"]])
    yield Table(
        "Million points a second",
        f"float32, one thread, batches of {BATCH:,}, median of {repeats} interleaved runs. Insertion starts from an "
        "empty sketch, and deletion removes every point again. Generated data is fifty Gaussian groups. "
        "betula-cluster and bico keep summaries of 5,000; River's STREAMKMeans and scikit-learn's MiniBatchKMeans "
        f"keep only {K} centres. The two slow peers read only the start of the data: River {RIVER_POINTS:,} "
        f"ready-made dicts, and bico, once, what it can in {BICO_SECONDS} s.",
        ["data", "d", "points", *STREAMPROC_TRIALS, *PEERS],
        measured,
    )
    yield Table(
        "Times as fast as each peer",
        "The slower of insertion and deletion, over the peer's insertion. Below 1, the peer wins.",
        ["data", "d", *PEERS, "betula (streamproc without ids)"],
        ratios,
    )


def insert_once(
    X: np.ndarray, ids: Any = None, weights: Any = None, groups: Any = None, **options: Any
) -> int:
    """Insert `X` into a new sketch of its dtype in one call, and apply the rows that remain buffered."""
    sketch = Sketch(
        X.shape[1], dtype=X.dtype, weighted=weights is not None, grouped=groups is not None, **options
    )
    sketch.insert(X, ids, weights=weights, groups=groups)
    return sketch.nbytes


def generate_float64_points(row_count: int, dim: int, seed: int) -> np.ndarray:
    """Return a mixture whose coordinates use all 53 bits."""
    return generate_mixture(row_count, dim, seed) + np.random.default_rng(seed).normal(
        0, 1e-3, (row_count, dim)
    )


def measure_warm_rates(
    runs: dict[str, Callable[[], object]], row_count: int, repeats: int
) -> dict[str, float]:
    """Like `measure_rates`, after one untimed round if the input is small, which loads the kernels."""
    trials = {name: (row_count, run) for name, run in runs.items()}
    if row_count <= OPTION_SIZES[0]:
        measure_rates(trials, 1)
    return measure_rates(trials, repeats)


def measure_single_calls(options: Options, repeats: int) -> Table:
    rows = []
    for dim, sizes in SINGLE_CALL_SIZES.items():
        for row_count in sizes[:1] if options.quick else sizes:
            X = generate_float64_points(row_count, dim, seed=3)
            narrow_X = X.astype(np.float32)
            runs = {
                "default": partial(insert_once, X),
                "betula": partial(models.fit_betula, X),
                "float32": partial(insert_once, narrow_X, np.arange(row_count)),
                "betula float32": partial(models.fit_betula, narrow_X),
                "MiniBatchKMeans": partial(models.fit_minibatch, narrow_X),
            }
            default, betula, narrow, narrow_betula, minibatch = measure_warm_rates(
                runs, row_count, repeats
            ).values()
            ratios = default / betula, narrow / narrow_betula, narrow / minibatch
            rows.append([dim, row_count, default / 1e6, narrow / 1e6, *ratios])
    return Table(
        "The default call and the fastest",
        "Million points a second on one thread, for one call of `insert` on an empty sketch. The default is "
        "`Sketch(dim).insert(X)`, with float64 and no ids; the fastest has float32 and integer ids. Each peer "
        f"reads the same array in batches of {BATCH:,}.",
        [
            "d",
            "points",
            "default",
            "float32, ids",
            "default ÷ betula",
            "float32 ÷ betula",
            "float32 ÷ MiniBatchKMeans",
        ],
        rows,
    )


def insert_small_batches(X: np.ndarray, ids: np.ndarray) -> int:
    sketch = Sketch(X.shape[1], dtype=X.dtype)
    for rows in models.iterate_batches(len(X), SMALL_BATCH):
        sketch.insert(X[rows], ids[rows])
    return sketch.nbytes


def create_option_runs(X: np.ndarray) -> dict[str, Callable[[], object]]:
    rng, ids = np.random.default_rng(4), np.arange(len(X))
    groups = rng.integers(5, size=len(X))
    names = np.array(["north", "south", "east", "west", "centre"])[groups]
    return {
        "plain": partial(insert_once, X, ids),
        "text ids": partial(insert_once, X, [f"order-{number}" for number in range(len(X))]),
        "weights": partial(insert_once, X, ids, rng.lognormal(size=len(X))),
        "integer groups": partial(insert_once, X, ids, groups=groups),
        "text groups": partial(insert_once, X, ids, groups=names),
        "cosine": partial(insert_once, X, ids, metric="cosine"),
        f"batches of {SMALL_BATCH}": partial(insert_small_batches, X, ids),
    }


def measure_options(options: Options, repeats: int) -> Table:
    rows = []
    for dim in OPTION_DIMS:
        for row_count in OPTION_SIZES[:1] if options.quick else OPTION_SIZES:
            rates = measure_warm_rates(
                create_option_runs(generate_mixture(row_count, dim, 4)), row_count, repeats
            )
            plain = rates.pop("plain")
            rows.append([dim, row_count, plain / 1e6, *(rate / plain for rate in rates.values())])
    return Table(
        "The cost of each option",
        "One thread. `plain` is million points a second with float32 and integer ids, and the other columns are "
        "fractions of that rate. Text ids are a Python list; the five groups are in a NumPy array.",
        ["d", "points", "plain", *rates],
        rows,
    )


def measure_threads(options: Options, repeats: int) -> Table:
    rows = []
    for dim, sizes in SINGLE_CALL_SIZES.items():
        for row_count in sizes[:1] if options.quick else sizes:
            X, row = generate_float64_points(row_count, dim, seed=1), [dim, row_count]
            for arguments in ((X,), (X.astype(np.float32), np.arange(row_count))):
                runs = {
                    "one": partial(insert_once, *arguments, threads=1),
                    "all": partial(insert_once, *arguments),
                }
                serial, parallel = measure_warm_rates(runs, row_count, repeats).values()
                row += [parallel / 1e6, parallel / serial]
            rows.append(row)
    return Table(
        "All cores",
        f"Million points a second for one `Sketch` with its default of {get_thread_count()} threads, and the ratio to "
        "`threads=1`. The calls are the default and the fastest.",
        ["d", "points", "default", "ratio", "float32, ids", "ratio"],
        rows,
    )


def create_single_point_trials(X: np.ndarray) -> dict[str, Trial]:
    points, samples = X.tolist(), to_dicts(X)

    def insert() -> int:
        sketch = Sketch(X.shape[1], dtype="float32")
        for number, point in enumerate(points):
            sketch.insert([point], [number])
        return sketch.nbytes

    def run_adapter() -> int:
        model = SketchClusterer(K)
        learn_samples(model, samples)
        live = model._get_model(samples[0])
        model._flush_buffer(live)  # every public way to empty its buffer would also solve
        return live.sketch.nbytes

    return {"insert": (len(X), insert), "adapter": (len(X), run_adapter), "River": create_river_trial(X)}


def measure_single_points(options: Options, repeats: int) -> Table:
    rows = []
    for dim in SIZES:
        X = generate_mixture(1_000 if options.quick else 20_000, dim, seed=2)
        measure_rates(create_single_point_trials(X[:1_000]), 1)
        insert, adapter, river = measure_rates(create_single_point_trials(X), repeats).values()
        rows.append([dim, 1e6 / insert, 1e6 / adapter, 1e6 / river, insert / river, adapter / river])
    return Table(
        "One point a call",
        "Microseconds a call from Python, staged work included: `Sketch.insert` with a list and an id, and "
        "`learn_one` with a dict on streamproc's River adapter and on STREAMKMeans. Above 1, streamproc is faster.",
        ["d", "`insert`", "adapter", "River", "River ÷ `insert`", "River ÷ adapter"],
        rows,
    )


def measure_tables(options: Options) -> Iterator[Table]:
    repeats = 1 if options.quick else REPEATS
    with threadpool_limits(1):
        yield from call_with_threads(1, list, measure_batches(options, repeats))
        for measure_table in (measure_single_calls, measure_options, measure_single_points):
            yield call_with_threads(1, measure_table, options, repeats)
        yield measure_threads(options, repeats)
