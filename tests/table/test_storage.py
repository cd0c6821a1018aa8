import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from sketches.table.table import SketchTable

X = np.random.default_rng(0).normal(size=(3000, 2))


@pytest.fixture
def directory(tmp_path):
    with SketchTable(2, path=tmp_path) as table:
        table.upsert(range(len(X)), X)
    return tmp_path


def test_killed_process_keeps_the_last_save(directory):
    script = """
import sys, numpy as np
from sketches.table.table import SketchTable
table = SketchTable(2, path=sys.argv[1])
table.apply([0], [[0, 0]], [True])
table.commit(b"offsets")
table.upsert(["a"], [[1, 2]])
table.clear()
table.apply(np.arange(1_500_000), np.ones((1_500_000, 2)), np.zeros(1_500_000, bool))
print(flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, directory], **pipes) as process:
        assert process.stdout.readline()
        with pytest.raises(ValueError, match="in use by another process"):
            SketchTable(2, path=directory)
        process.kill()
    with SketchTable(2, path=directory) as table:
        assert (table.note, len(table)) == (b"offsets", len(X))
        np.testing.assert_array_equal(table.get([0, 1, "a"]), [[np.nan, np.nan], X[1], [1, 2]])


def test_index_is_locked_while_open(directory):
    with SketchTable(2, path=directory) as table:
        with pytest.raises(ValueError, match="in use"):
            SketchTable(2, path=directory)
        table.delete(0)
    with pytest.raises(ValueError, match="closed"):
        table.delete(1)


def test_temporary_index_is_removed():
    with SketchTable(2) as table:
        table.upsert(1, [1, 1])
        assert any(table.path.iterdir())
    assert not table.path.exists()
    assert table.cluster(1).centers.tolist() == [[1, 1]]


@pytest.mark.parametrize("other", [{"dim": 3}, {"dim": 2, "seed": 1}, {"dim": 2, "dtype": "int64"}])
def test_different_settings_are_rejected_by_name(directory, other):
    with pytest.raises(ValueError, match=rf"other settings \({list(other)[-1]}="):
        SketchTable(path=directory, **other)
    with SketchTable(2, path=directory) as table:
        assert len(table) == len(X)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("PRAGMA user_version = 3", "format 3"),
        ("PRAGMA application_id = 0", "some other database"),
        ("DELETE FROM blocks WHERE number = 5", "damaged"),
        ("UPDATE state SET end = end - 1", "damaged"),
        ("UPDATE origin SET secret = zeroblob(16)", "damaged"),
        ("DROP TABLE state", "damaged"),
    ],
)
def test_modified_index_is_rejected(directory, statement, message):
    with closing(sqlite3.connect(directory / "index.sqlite")) as db:
        db.executescript(statement)
    with pytest.raises(ValueError, match=message):
        SketchTable(2, path=directory)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: b"text" * 100,
        lambda data: data.replace(X[7].tobytes(), X[8].tobytes()),
    ],
)
def test_corrupt_file_is_rejected(directory, corrupt):
    file = directory / "index.sqlite"
    file.write_bytes(corrupt(file.read_bytes()))
    with pytest.raises(ValueError, match="damaged"):
        SketchTable(2, path=directory)


def test_full_disk_keeps_the_last_save(directory):
    table = SketchTable(2, path=directory)
    table._log._db.execute("PRAGMA max_page_count = 1")  # SQLite raises the limit to the current size
    with pytest.raises(OSError, match="space"):
        table.upsert(range(len(X)), X + 1)
    with SketchTable(2, path=directory) as table:
        np.testing.assert_array_equal(table.get(range(len(X))), X)


def test_file_size_depends_on_live_ids_not_on_updates(tmp_path):
    with SketchTable(100, path=tmp_path, max_k=1) as table:
        for version in range(40):
            table.upsert(range(1000), np.full((1000, 100), version))
    assert (tmp_path / "index.sqlite").stat().st_size < 40 * 1000 * 800 / 2


def test_format_1_is_readable(tmp_path):
    shutil.copy(Path(__file__).with_name("format-1.sqlite"), tmp_path / "index.sqlite")
    with SketchTable(2, path=tmp_path) as table:
        assert (table.note, len(table)) == (b"note", 2)
        np.testing.assert_array_equal(table.get(["a", 17, "b"]), [[1, 2], [3, 4], [np.nan, np.nan]])


def test_column_names_of_the_first_frame_are_saved(tmp_path):
    with SketchTable(2, path=tmp_path) as table:
        table.upsert(["a"], pd.DataFrame({"x": [1], "y": [2]}))
    with SketchTable(2, path=tmp_path) as table:
        table.upsert(["b"], pd.DataFrame({"y": [2], "x": [1]}))
        assert table.get(["a", "b"]).tolist() == [[1, 2], [1, 2]]


@pytest.mark.parametrize("is_existing", [False, True])
def test_index_and_journal_are_private(tmp_path, request, is_existing):
    previous_umask = os.umask(0o022)
    request.addfinalizer(lambda: os.umask(previous_umask))
    path = tmp_path / "table"
    if is_existing:
        path.mkdir()
        shutil.copyfile(Path(__file__).with_name("format-1.sqlite"), path / "index.sqlite")
    with SketchTable(2, path=path) as table:
        table.upsert(["a"], [[1, 2]])
        modes = {file.name: file.stat().st_mode & 0o777 for file in path.iterdir()}
    assert modes == {"index.sqlite": 0o600, "index.sqlite-wal": 0o600}
    assert path.stat().st_mode & 0o777 == (0o755 if is_existing else 0o700)
