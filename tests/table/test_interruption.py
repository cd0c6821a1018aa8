"""After an exception at any line, a table stays open and its index agrees with its sketch."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sketches import SketchTable
from sketches.table import log
from tests.sketch.fault_injection import generate_interrupted
from tests.sketch.helpers import build_sketch

IDS = np.arange(1, 301)
X = np.random.default_rng(0).normal(size=(300, 2))
TABLE_MODULES = {"table", "store", "log", "erasure", "hash_index"}


@pytest.fixture
def create_table(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "_SCAN_BYTES", 4096)  # chunks of 126 records, so that batches are split
    counter = itertools.count()

    def create_filled_table(durable=False):
        table = SketchTable(2, path=tmp_path / str(next(counter)) if durable else None, max_k=1)
        table.upsert(IDS, X - 1)
        table.upsert(IDS, X)  # the next batch starts a compaction
        return table

    return create_filled_table


def read_consistent_points(table):
    sketch = table.sketch.copy()  # taken before get() recovers the index
    points = table.get(IDS)
    is_live = ~np.isnan(points[:, 0])
    assert sketch == table.sketch == build_sketch(points[is_live], IDS[is_live], max_k=1)
    return points


def test_interrupted_upsert_applies_a_prefix(create_table):
    prefix_lengths = set()
    for table in generate_interrupted(
        create_table, lambda table: table.upsert(IDS, X + 1), TABLE_MODULES | {"sketch"}
    ):
        with table:
            points = read_consistent_points(table)
            prefix_length = (points == X + 1).all(axis=1).sum()
            np.testing.assert_array_equal(points, [*X[:prefix_length] + 1, *X[prefix_length:]])
            prefix_lengths.add(prefix_length)
            table.upsert(IDS, X + 2)
            np.testing.assert_array_equal(read_consistent_points(table), X + 2)
    assert prefix_lengths == {0, 126, 252, 300}


def test_interrupted_clear_is_atomic(create_table):
    lengths = set()
    for table in generate_interrupted(create_table, SketchTable.clear, TABLE_MODULES):
        with table:
            read_consistent_points(table)
            lengths.add(len(table))
    assert lengths == {0, 300}


@pytest.mark.parametrize("commit_again", [False, True])
def test_interrupted_commit_keeps_the_note_with_its_changes(create_table, commit_again):
    def create_changed_table():
        table = create_table(durable=True)
        table.apply(IDS[:200], X[:200], np.ones(200, bool))
        return table

    for table in generate_interrupted(
        create_changed_table, lambda table: table.commit(b"new"), TABLE_MODULES
    ):
        if commit_again:
            table.commit(b"new")
            assert all(X[0].tobytes() not in file.read_bytes() for file in table.path.iterdir())
        table.close()
        with SketchTable(2, path=table.path, max_k=1) as reopened:
            assert (reopened.note, len(reopened)) in [(b"new", 100), (b"", 300)][: 2 - commit_again]
            np.testing.assert_array_equal(reopened.get(IDS[200:]), X[200:])


def test_threads_share_a_table():
    with SketchTable(2, max_k=1) as table:

        def update_and_read(offset):
            table.upsert(IDS, X + offset)
            return table.coreset().weights.sum(), np.ptp(table.get(IDS) - X).round(6)

        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(update_and_read, range(60))) == {(300, 0)}
        read_consistent_points(table)
