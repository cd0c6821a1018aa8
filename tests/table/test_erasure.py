"""The table's files contain no bytes of a deleted id."""

import shutil

import numpy as np
import pytest

from sketches import SketchTable
from sketches.hashing import compute_tags
from sketches.table import erasure, log

IDS = np.random.default_rng(0).integers(2**61, 2**62, 500)
X = np.random.default_rng(0).normal(size=(500, 2))


def count_stored_values(directory, *values):
    """Return how many of these ids and coordinates are in the files, offset any alignment."""
    data = b"".join(file.read_bytes() for file in directory.iterdir())
    stored = [
        compute_tags(array, len(array)) if array.dtype == int else array for array in map(np.ravel, values)
    ]
    expected_words = np.concatenate([array.view(np.uint64) for array in stored])
    words = np.concatenate(
        [np.frombuffer(data, np.uint64, (len(data) - offset) // 8, offset) for offset in range(8)]
    )
    return np.isin(expected_words, words[words != 0]).sum()


@pytest.mark.parametrize("dim", [1, 2, 100, 260, 700])
def test_commit_erases_every_version(tmp_path, monkeypatch, dim):
    monkeypatch.setattr(log, "_SCAN_BYTES", 1 << 13)  # so that the log is compacted
    rng, versions, deleted_rows = np.random.default_rng(dim), {}, []
    ids = IDS[: 500 if dim < 100 else 40]
    for _ in range(4):
        with SketchTable(dim, path=tmp_path, max_k=1) as table:
            for _ in range(25):
                batch_ids = rng.choice(ids, rng.choice([1, 3, len(ids) // 3]))
                rows, deleted = rng.normal(size=(len(batch_ids), dim)), rng.random(len(batch_ids)) < 0.2
                table.apply(batch_ids, rows, deleted)
                for id_, row, deletion in zip(batch_ids, rows, deleted, strict=True):
                    if deletion:
                        deleted_rows += versions.pop(id_, [])
                    else:
                        versions.setdefault(id_, []).append(row)
            table.commit()
            assert count_stored_values(tmp_path, deleted_rows, np.setdiff1d(ids, list(versions))) == 0
            assert len(table) == len(versions) == count_stored_values(tmp_path, list(versions))
            np.testing.assert_array_equal(
                table.get(list(versions)), [array[-1] for array in versions.values()]
            )
    assert table._log.start > 0


@pytest.fixture
def table(tmp_path):
    with SketchTable(2, path=tmp_path / "table") as table:
        table.upsert(IDS, X + 1)
        table.upsert(IDS, X)
        table.delete(IDS[:3])
        yield table


def test_close_erases_only_saved_deletions(table):
    table.apply(IDS[3:5], X[3:5], [True, True])
    table.clear()
    table.close()
    assert count_stored_values(table.path, IDS[:3], X[:3], X[:3] + 1) == 0
    with SketchTable(2, path=table.path) as reopened:
        np.testing.assert_array_equal(reopened.get(IDS[3:]), X[3:])


def test_open_erases_deletions_of_a_killed_process(table, tmp_path):
    copied_directory = shutil.copytree(table.path, tmp_path / "copied_directory")
    assert count_stored_values(copied_directory, X[:3]) == 6
    with SketchTable(2, path=copied_directory) as reopened:
        assert count_stored_values(copied_directory, IDS[:3], X[:3], X[:3] + 1) == 0
        assert reopened.sketch == table.sketch


def test_overdue_deletions_are_erased_without_a_commit(table, monkeypatch):
    monkeypatch.setattr(erasure, "MAX_ERASURE_DELAY_SECONDS", 0)
    table.upsert(["new"], [[1, 2]])
    assert count_stored_values(table.path, IDS[:3], X[:3], X[:3] + 1) == 0


def test_clear_erases_old_points_and_keeps_new_ones(table, monkeypatch):
    monkeypatch.setattr(erasure, "MAX_ERASURE_DELAY_SECONDS", 0)
    table.commit()
    table.clear()
    table.upsert(range(1, 501), X + 2)
    assert count_stored_values(table.path, IDS, X, X + 1) == 0
    np.testing.assert_array_equal(table.get(range(1, 501)), X + 2)
