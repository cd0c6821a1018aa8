"""An index with timestamps and partition keys equals a dictionary that applies the same rules."""

import shutil
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from sketches import KeyedSketch, Sketch, SketchTable
from sketches.errors import InvalidInputError
from sketches.table import log
from sketches.table.stream_table import StreamTable
from streamproc.pipeline.modes.index_blocks import decode_block, encode_block

WINDOW_MS = 100
SAMPLES = Path(__file__).parent


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(log, "_SCAN_BYTES", 4096)


def apply_to_model(model, id_, timestamp, row):
    """`row` is None for a deletion, and otherwise (point, weight, key), with None for each value to keep."""
    latest_timestamp, latest_row = model.get(id_, (-np.inf, None))
    if timestamp < latest_timestamp:
        return
    if row is not None and row[0] is None:
        if latest_row is None or timestamp - latest_timestamp >= WINDOW_MS:
            return
        row = tuple(old if new is None else new for old, new in zip(latest_row, row, strict=True))
    model[id_] = timestamp, row


def build_model_sketch(model, cutoff):
    sketch = KeyedSketch(2, weighted=True)
    if live := [(id_, *row) for id_, (timestamp, row) in model.items() if row and timestamp > cutoff]:
        ids, points, weights, keys = map(list, zip(*live, strict=True))
        sketch.insert(points, ids, weights=weights, keys=keys)
    return sketch


def apply_random_batch(table, model, rng, now):
    count = int(rng.integers(1, 150))
    ids = [
        f"id-{number}" if number % 2 else str(number) for number in now // 2 + rng.integers(60, size=count)
    ]
    timestamps = now + rng.integers(1 - WINDOW_MS, 10, count) + 10**12 * (rng.random(count) < 0.002)
    X, is_deleted, is_kept = rng.normal(size=(count, 2)), rng.random(count) < 0.2, rng.random(count) < 0.3
    weights = np.where(is_kept & (rng.random(count) < 0.5), np.nan, rng.integers(1, 5, count))
    keys = [None if kept and rng.random() < 0.7 else f"key-{now // 50 + rng.integers(3)}" for kept in is_kept]
    for row, id_ in enumerate(ids):
        values = None if is_kept[row] else X[row].tolist(), None if np.isnan(weights[row]) else weights[row]
        apply_to_model(model, id_, int(timestamps[row]), None if is_deleted[row] else (*values, keys[row]))
    table.apply(
        ids,
        X,
        is_deleted,
        weights=weights,
        keep=np.column_stack([is_kept, is_kept]),
        partition_keys=pa.array(keys, pa.large_string()),
        timestamps=timestamps,
    )


def open_table(path=None):
    return StreamTable(2, path=path, is_keyed=True, window_ms=WINDOW_MS, weighted=True)


@pytest.mark.parametrize("seed", range(2))
def test_table_reopened_table_and_replica_equal_the_model(tmp_path, seed):
    rng, model, blocks, exported_end = np.random.default_rng(seed), {}, [], 0
    with ExitStack() as stack:
        table = stack.enter_context(open_table(tmp_path))
        for now in range(0, 1200, 20):
            table.expire_records(now - WINDOW_MS, now - 2 * WINDOW_MS)
            apply_random_batch(table, model, rng, now)
            assert table.sketch == build_model_sketch(model, now - WINDOW_MS)
            blocks += map(encode_block, table.export_blocks(exported_end, 50))
            exported_end = table.log_range.stop
            if now % 300 == 0:
                table.commit()
                table.close()
                table = stack.enter_context(open_table(tmp_path))
        assert table.log_range.start > 0 and len(table.log_range) < 1000
        for source in (blocks, map(encode_block, table.export_blocks(None, 50))):
            with open_table() as replica:
                replica.reset_index(table.secret, table.expiry)
                for block in source:
                    replica.load_block(decode_block(block, table.record_width))
                assert replica.sketch == table.sketch
                replica.expire_records(10**6, 10**6)
                assert replica.sketch == build_model_sketch(model, 10**6)


def test_deletion_outranks_an_older_upsert_and_a_late_record_never_counts():
    with StreamTable(1, window_ms=WINDOW_MS) as table:
        table.expire_records(10, 10)
        table.apply([1, 2, 3], [[0], [2], [3]], [True, False, False], timestamps=np.array([50, 10, 11]))
        table.apply([1, 3], [[1], [4]], [False, False], timestamps=np.array([49, 11]))
        np.testing.assert_array_equal(table.get([1, 2, 3]), [[np.nan], [np.nan], [4]])


def test_window_rows_may_repeat_or_lack_ids():
    with StreamTable(1, window_ms=WINDOW_MS) as table:
        table.insert_rows(np.ones((4, 1)), pa.array([7, 7, None, None]), np.array([30, 10, 20, 40]))
        assert len(table) == 4
        table.expire_records(20, 20)
        expected = Sketch(1)
        expected.insert([[1], [1]], [7, None])
        assert table.sketch == expected


def test_expiry_reads_only_the_records_that_expire(monkeypatch):
    with StreamTable(1, window_ms=10**6) as table:
        timestamps = np.random.default_rng(0).permutation(5000)
        table.apply(np.arange(5000), np.ones((5000, 1)), np.zeros(5000, bool), timestamps=timestamps)
        read_counts, parse_records = [], table._log._parse_records
        monkeypatch.setattr(
            table._log,
            "_parse_records",
            lambda data, count: read_counts.append(count) or parse_records(data, count),
        )
        table.expire_records(2, 2)
        assert (len(table), sum(read_counts)) == (4997, 3)


def test_commit_erases_deleted_and_expired_points_and_their_keys(tmp_path):
    X = np.array([[1.2345678, 0], [2.3456789, 0], [3.4567891, 0]])
    keys = pa.array(["deleted-key", "expired-key", "live-key"], pa.large_string())
    with open_table(tmp_path) as table:
        table.apply([1, 2, 3], X, [False] * 3, partition_keys=keys, timestamps=np.array([50, 10, 50]))
        table.commit()
        table.apply([1], [[0, 0]], [True], timestamps=np.array([60]))
        table.expire_records(10, 10)
        table.commit()
        stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert [point[:1].tobytes() in stored for point in X] == [False, False, True]
    assert [key.encode() in stored for key in keys.to_pylist()] == [False, False, True]


def test_kept_point_keeps_a_missing_weight_and_group():
    with SketchTable(1, weighted=True, grouped=True) as table:
        table.upsert([1, 2], [[1], [2]], [3, 4], ["a", "b"])
        table.apply(
            [1, 2], [[0], [0]], [False] * 2, weights=[np.nan, 5], groups=["c", None], keep=[[True]] * 2
        )
        expected = Sketch(1, weighted=True, grouped=True)
        expected.insert([[1], [2]], [1, 2], weights=[3, 5], groups=["c", "b"])
        assert table.sketch == expected


def test_index_refuses_another_record_layout(tmp_path):
    SketchTable(2, path=tmp_path, weighted=True).close()
    with pytest.raises(InvalidInputError, match="other settings"):
        open_table(tmp_path)


def test_format_2_and_block_format_1_are_readable(tmp_path):
    """The samples hold three points, of which one has expired, and a deletion of "gone" at time 70."""
    shutil.copy(SAMPLES / "format-2.sqlite", tmp_path / "index.sqlite")
    with open_table(tmp_path) as table, open_table() as replica:
        replica.reset_index(table.secret, table.expiry)
        replica.load_block(decode_block((SAMPLES / "block-1.msgpack").read_bytes(), table.record_width))
        expected = KeyedSketch(2, weighted=True)
        expected.insert([[1, 2], [3, 4]], [17, "text"], weights=[1, 2], keys=["Köln", ""])
        for index in (table, replica):
            keys = pa.array(["a"], pa.large_string())
            index.apply(["gone"], [[0, 0]], [False], partition_keys=keys, timestamps=np.array([69]))
            assert index.sketch == expected and index.expiry == (20, 5)
