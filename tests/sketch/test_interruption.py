"""After an exception at any line, a sketch equals the sketch of its first `len` rows."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest

from sketches import Sketch
from sketches.dynamic import batch_buffer, row_buffer, tables
from tests.sketch.fault_injection import generate_interrupted
from tests.sketch.helpers import build_sketch

X = np.random.default_rng(0).integers(256, size=(24_000, 2)).astype(float)
STRATA_MODULES = {
    "sketch",
    "batch_buffer",
    "locking",
    "redo_log",
    "strata",
    "tables",
    "kset",
    "counters",
    "heavy_hitters",
}
MODULES_BY_METHOD = {"strata": STRATA_MODULES, "heavy-cells": {"state", "counts"}}
# For each method, a row count at which the state holds both lists and tables.
for_each_method = pytest.mark.parametrize(
    ("method", "row_count"), [("strata", 24_000), ("heavy-cells", 9_000)]
)


@cache
def build_prefix(method, row_count):
    return build_sketch(X[:row_count], method=method, max_k=1, delta=255)


@cache
def serialize_prefix(method, row_count):
    return build_prefix(method, row_count).to_bytes()


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(batch_buffer, "_CHUNK_ITEMS", 3_000)
    monkeypatch.setattr(batch_buffer, "_BUFFER_BYTES", 100_000)


@pytest.mark.usefixtures("small_chunks")
@for_each_method
def test_interrupted_insert_applies_a_prefix(method, row_count):
    start, lengths = row_count // 3, set()
    for sketch in generate_interrupted(
        build_prefix(method, start).copy,
        lambda sketch: sketch.insert(X[start:row_count]),
        MODULES_BY_METHOD[method] | {"sketch"},  # the other modules run only after a chunk is committed
    ):
        assert sketch.to_bytes() == serialize_prefix(method, len(sketch))
        lengths.add(len(sketch))
    assert len(lengths) > 1


@pytest.mark.usefixtures("small_chunks")
def test_interrupted_delete_can_be_continued():
    def delete_rows(sketch):
        sketch.delete(X[: len(sketch)][:5_999:-1])

    for sketch in generate_interrupted(
        build_prefix("strata", 18_000).copy, delete_rows, {"sketch", "strata"}
    ):
        delete_rows(sketch)
        assert sketch.to_bytes() == serialize_prefix("strata", 6_000)


def test_interrupted_single_rows_apply_a_prefix(monkeypatch):
    monkeypatch.setattr(row_buffer, "_MAX_VALUES", 4)

    def insert_rows(sketch):
        for row in X[:5]:
            sketch.insert(row)

    for sketch in generate_interrupted(lambda: Sketch(2, max_k=1), insert_rows, STRATA_MODULES):
        assert sketch == build_sketch(X[: len(sketch)], max_k=1)


@for_each_method
def test_interrupted_merge_is_atomic_even_if_the_source_changes(method, row_count):
    half = row_count // 2
    second_half = build_prefix(method, row_count) - build_prefix(method, half)
    lengths = set()
    for target, source in generate_interrupted(
        lambda: (build_prefix(method, half).copy(), second_half.copy()),
        lambda pair: pair[0].__iadd__(pair[1]),
        MODULES_BY_METHOD[method],
    ):
        source -= second_half
        assert target.to_bytes() == serialize_prefix(method, len(target))
        lengths.add(len(target))
    assert row_count in lengths and lengths <= {half, row_count}


def test_interrupted_coreset_changes_nothing():
    def create_sketch():
        sketch = build_prefix("strata", 18_000).copy()
        sketch.insert(X[18_000:19_000])  # stays in the buffer, and then in the lists
        return sketch

    for sketch in generate_interrupted(create_sketch, Sketch.coreset, STRATA_MODULES):
        assert sketch.to_bytes() == serialize_prefix("strata", 19_000)


def test_failed_allocation_loses_no_rows(monkeypatch):
    def fail_allocation(*_):
        raise MemoryError

    sketch = build_sketch(X, max_k=1, delta=255)
    with monkeypatch.context() as patch:
        patch.setattr(tables, "_allocate_aligned", fail_allocation)
        for _ in range(2):
            with pytest.raises(MemoryError):
                sketch.coreset()
    assert sketch.to_bytes() == serialize_prefix("strata", len(X))


@pytest.fixture
def set_timer():
    """Returns a function that schedules a signal handler after a number of seconds of CPU time."""

    def schedule_handler(handler, seconds):
        signal.signal(signal.SIGPROF, handler)
        signal.setitimer(signal.ITIMER_PROF, seconds)

    previous_handler = signal.getsignal(signal.SIGPROF)
    yield schedule_handler
    signal.setitimer(signal.ITIMER_PROF, 0)
    signal.signal(signal.SIGPROF, previous_handler)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_real_signals_lose_no_row_and_release_the_lock(set_timer):
    build_sketch(X, max_k=1).coreset()  # loads the kernels
    sketch, rows, interrupt_count = Sketch(2, max_k=1), X.tolist(), 0
    for _ in range(40):
        try:
            set_timer(signal.default_int_handler, 0.001)
            for _ in range(20_000):  # bounded, because Python discards an exception raised in a finalizer
                sketch.insert(rows[len(sketch) % len(rows)])
            set_timer(signal.SIG_IGN, 0)
        except KeyboardInterrupt:
            interrupt_count += 1
    assert interrupt_count > 10
    results = []
    reader = threading.Thread(target=lambda: results.append(sketch.to_bytes()), daemon=True)
    reader.start()
    reader.join(60)
    assert results == [build_sketch(np.resize(X, (len(sketch), 2)), max_k=1).to_bytes()]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_real_signals_lose_no_row_on_several_threads(set_timer):
    rows = np.random.default_rng(0).normal(size=(600_000, 2))
    expected = build_sketch(rows, max_k=1, threads=1).to_bytes()
    sketch, interrupt_count = Sketch(2, max_k=1, threads=4), 0
    for attempt in range(60):
        try:
            set_timer(signal.default_int_handler, 0.001 * (1 + attempt % 8))
            sketch.insert(rows[len(sketch) :])
            set_timer(signal.SIG_IGN, 0)
        except KeyboardInterrupt:
            interrupt_count += 1
    sketch.insert(rows[len(sketch) :])
    assert interrupt_count > 1
    assert sketch.to_bytes() == expected


def test_reentrant_call_is_rejected():
    class ReentrantRows:
        def __array__(self, *_, **__):
            sketch.coreset()

    sketch = Sketch(2)
    with pytest.raises(RuntimeError, match="reentrant call"):
        sketch.insert(ReentrantRows())
    assert sketch == Sketch(2)


@pytest.mark.usefixtures("small_chunks")
@for_each_method
def test_concurrent_calls_see_complete_batches(method, row_count):
    sketch = build_prefix(method, 0).copy()
    batches = np.split(X[:row_count], 30)

    def insert_and_read(batch):
        sketch.insert(batch)
        return sketch.coreset().weights.sum() / len(batch)

    with ThreadPoolExecutor(4) as pool:
        batch_counts = np.array(list(pool.map(insert_and_read, batches)))
    np.testing.assert_allclose(batch_counts, batch_counts.round())
    assert sketch.to_bytes() == serialize_prefix(method, row_count)


def test_opposite_merges_do_not_deadlock():
    left, right = Sketch(2), Sketch(2)

    def merge_repeatedly(target, source):
        for _ in range(2_000):
            target += source

    threads = [
        threading.Thread(target=merge_repeatedly, args=pair, daemon=True)
        for pair in ((left, right), (right, left))
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert (left.revision, right.revision) == (2_000, 2_000)
