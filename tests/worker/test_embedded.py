import asyncio
import threading
import time

import numpy as np
import pyarrow as pa
import pytest

from sketches import Sketch
from streamproc.config import make_config
from streamproc.embedded import Ask, run_embedded
from streamproc.errors import UserError
from streamproc.pipeline.persistence.directory_store import DirectoryStore
from tests.worker.harness import generate_blobs

SETTINGS = {"name": "test", "points": {"columns": ["x", "y"]}, "clustering": {"k": 8, "every": "20ms"}}
CONFIG = make_config(SETTINGS)
POINTS = generate_blobs(3000)


def make_rows(start, stop, op="insert"):
    x, y = POINTS[start:stop].T
    return pa.table({"op": [op] * len(x), "id": np.arange(start, stop), "x": x, "y": y})


def test_each_ask_covers_exactly_the_preceding_rows(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    clusterings = []

    def generate_tables():
        yield from (Ask(), make_rows(0, 1000), make_rows(1000, 3000), Ask())
        assert len(clusterings) == 2
        yield make_rows(0, 2500, "delete")

    final = run_embedded(CONFIG, generate_tables(), on_clustering=clusterings.append)
    assert [(record.sequence, record.points) for record in clusterings] == [(1, 0), (2, 3000), (3, 500)]
    assert final == clusterings[-1] and final.exact and final.offsets == {0: 5500}
    centers = np.array([cluster.center for cluster in final.clusters])
    assert final.cost == pytest.approx(
        np.linalg.norm(POINTS[2500:, None] - centers, axis=2).min(axis=1).sum()
    )
    assert not list(tmp_path.iterdir()) and capfd.readouterr() == ("", "")
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("streamproc")]


def test_rejects_are_numbered_across_tables():
    rejects = []
    invalid_table = pa.table({"x": [1.0, float("nan")], "y": [1.0, 2.0]})
    final = run_embedded(
        CONFIG,
        [make_rows(0, 10), invalid_table, invalid_table],
        on_reject=lambda row, _reason: rejects.append(row),
    )
    assert (rejects, final.rejected, final.points) == ([11, 13], 2, 12)


def test_unmatched_deletions_are_reported_and_remove_nothing():
    final = run_embedded(CONFIG, [make_rows(0, 10), make_rows(20, 23, "delete")])
    assert (final.points, final.unmatched_deletes) == (10, 3)
    assert "match no insertion" in final.warnings[0]
    assert "match no insertion" in run_embedded(CONFIG, [make_rows(0, 3, "delete")]).warnings[0]


@pytest.mark.parametrize("error", [OSError("disk"), KeyboardInterrupt()])
def test_input_exception_reaches_the_caller(error):
    def generate_tables():
        yield make_rows(0, 10)
        raise error

    with pytest.raises(type(error)) as caught:
        run_embedded(CONFIG, generate_tables())
    assert caught.value is error


@pytest.mark.parametrize("callback", ["on_reject", "on_clustering"])
def test_callback_exception_stops_the_run_without_a_checkpoint(callback, tmp_path, capfd):
    def raise_error(*_):
        raise BrokenPipeError

    def generate_forever():
        while True:
            yield from (pa.table({"x": [float("inf")], "y": [0.0]}), Ask())

    with pytest.raises(BrokenPipeError):
        run_embedded(
            make_config(SETTINGS | {"checkpoint_every": "1h"}),
            generate_forever(),
            store=tmp_path,
            **{callback: raise_error},
        )
    assert not list(tmp_path.iterdir()) and capfd.readouterr().err == ""


def test_slow_clustering_does_not_block_ingestion():
    solving, ingested = threading.Event(), threading.Event()

    def block_callback(_clustering):
        solving.set()
        assert ingested.wait(200)

    def generate_tables():
        yield make_rows(0, 10)
        assert solving.wait(200)  # scheduled, while the input is idle
        yield from (make_rows(start, start + 10) for start in range(10, 500, 10))
        ingested.set()

    assert run_embedded(CONFIG, generate_tables(), on_clustering=block_callback, scheduled=True).points == 500


def test_backpressure_limits_read_ahead():
    rejects, read_ahead_counts = [], []

    def block_callback(row, _reason):
        time.sleep(0.005)
        rejects.append(row)

    def generate_tables():
        for count in range(40):
            read_ahead_counts.append(count - len(rejects))
            yield pa.table({"x": [float("nan")], "y": [0.0]})

    run_embedded(CONFIG, generate_tables(), on_reject=block_callback)
    assert 2 <= max(read_ahead_counts) <= 4


def test_run_resumes_from_the_store(tmp_path):
    run_embedded(CONFIG, [make_rows(0, 1000)], store=tmp_path)
    assert run_embedded(CONFIG, [make_rows(0, 700), make_rows(700, 3000)], store=tmp_path).points == 3000
    expected = Sketch(dim=2)
    expected.insert(POINTS, ids=np.arange(3000))
    assert DirectoryStore(tmp_path).load(0).sketch == expected.to_bytes()

    with pytest.raises(UserError, match="covers 3,000 rows, but the input has 10"):
        run_embedded(CONFIG, [make_rows(0, 10)], store=tmp_path)
    with pytest.raises(UserError, match=r"\[points\]"):
        run_embedded(make_config(SETTINGS | {"points": {"columns": ["y", "x"]}}), [], store=tmp_path)


def test_runs_inside_an_event_loop():
    async def run_notebook_cell():
        return run_embedded(CONFIG, [make_rows(0, 10)])

    assert asyncio.run(run_notebook_cell()).points == 10
