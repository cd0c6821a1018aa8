"""Real Spark and Dask clusters of two worker processes, one of which is killed during the job."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import pytest
from pyspark.ml.linalg import Vectors

from sketches import KeyedSketch, Sketch
from sketches.adapters import dask as dask_adapter
from sketches.adapters import spark as spark_adapter
from sketches.adapters.arrow import MERGE_FAN_IN
from tests.engines.clusters import run_dask, run_spark

ROW_COUNT = 60_000  # enough for saturated strata, which are not stored as lists
PARTITION_COUNT = MERGE_FAN_IN + 2  # so that the tree has two levels
FATAL_ID = 45_000  # the first task that reaches this row kills its worker, which holds finished sketches
OPTIONS = {"columns": ["x", "y"], "id": "id", "sign": "sign"}


@pytest.fixture(scope="module")
def events():
    """Insertions, followed by deletions of some of them in another partition."""
    X = np.random.default_rng(0).normal(size=(ROW_COUNT, 2))
    rows = pd.DataFrame({"id": range(ROW_COUNT), "x": X[:, 0], "y": X[:, 1], "sign": 1})
    return pd.concat([rows, rows[:5000].assign(sign=-1)], ignore_index=True)


@pytest.fixture(scope="module")
def serial_sketch(events):
    sketch, live_rows = Sketch(2), events[5000:ROW_COUNT]
    sketch.insert(live_rows[["x", "y"]], live_rows["id"])
    return sketch


def record_task(directory, ids, worker_pid):
    """Record the worker's process id, and kill the worker the first time that `ids` has FATAL_ID."""
    Path(directory, f"worker-{worker_pid}").touch()
    if FATAL_ID in ids:
        with suppress(FileExistsError):
            Path(directory, "killed").touch(exist_ok=False)
            os.kill(worker_pid, signal.SIGKILL)


def assert_worker_was_killed(directory):
    assert (directory / "killed").exists() and len(list(directory.glob("worker-*"))) >= 2


def assert_labels_match(labelled, result):
    labels, distances = result.assign(labelled[["x", "y"]])
    assert labelled["cluster"].tolist() == labels.tolist()
    assert np.allclose(labelled["distance"].to_numpy(float), distances)


def test_dask_cluster(tmp_path, events, serial_sketch):
    def pass_partition(partition):
        record_task(tmp_path, partition["id"].to_numpy(), os.getpid())
        return partition

    frame = dd.from_pandas(events, npartitions=PARTITION_COUNT)
    with run_dask(tmp_path / "dask", 2):
        assert dask_adapter.build_sketch(frame, **OPTIONS).to_bytes() == serial_sketch.to_bytes()
        sketch = dask_adapter.build_sketch(frame.map_partitions(pass_partition, meta=events[:0]), **OPTIONS)
        assert sketch.to_bytes() == serial_sketch.to_bytes()
        assert_worker_was_killed(tmp_path)

        result = sketch.cluster(3)
        labelled = dask_adapter.assign_clusters(frame, result).compute()
    pd.testing.assert_frame_equal(labelled[events.columns], events)
    assert_labels_match(labelled, result)


@pytest.mark.timeout(600)  # four JVMs start, beside other tests
def test_spark_cluster(tmp_path, events, serial_sketch):
    def pass_batches(batches):
        executor = next(process for process in psutil.Process().parents() if process.name() == "java")
        for batch in batches:
            record_task(tmp_path, batch["id"].to_numpy(), executor.pid)
            yield batch

    (tmp_path / "events").mkdir()
    for index, rows in enumerate(np.array_split(events.index, PARTITION_COUNT)):
        events.loc[rows].to_parquet(tmp_path / f"events/{index}.parquet", index=False)
    with run_spark(tmp_path / "spark", 2) as spark:
        spark.conf.set("spark.sql.files.minPartitionNum", PARTITION_COUNT)
        frame = spark.read.parquet(str(tmp_path / "events"))
        assert spark_adapter.build_sketch(frame, **OPTIONS).to_bytes() == serial_sketch.to_bytes()

        result = serial_sketch.cluster(3)
        labelled = spark_adapter.assign_clusters(frame.where("id < 100"), result).toArrow().to_pandas()
        assert list(labelled) == [*events, "cluster", "distance"] and len(labelled) == 200
        assert_labels_match(labelled, result)

        vectors = [Vectors.dense(1, 2, 3), Vectors.sparse(3, {2: 5.0}), Vectors.sparse(3, {})]
        rows = list(zip(vectors, ["a", "b", "b"], [1, 2, 3], strict=True))
        vector_frame = spark.createDataFrame(rows, ["ml.features", "city", "amount"])
        options = {"vector": "ml.features", "key_by": "city"}
        keyed = spark_adapter.build_sketch(vector_frame, weight="amount", **options)
        expected = KeyedSketch(3, weighted=True)
        expected.insert([vector.toArray() for vector in vectors], keys=["a", "b", "b"], weights=[1, 2, 3])
        assert keyed.to_bytes() == expected.to_bytes()
        labelled = spark_adapter.assign_clusters(vector_frame, keyed.cluster(1, "k-means"), **options)
        assert [row.distance for row in labelled.collect()] == pytest.approx([0, 3, 2])

        sketch = spark_adapter.build_sketch(frame.mapInArrow(pass_batches, frame.schema), **OPTIONS)
        assert sketch.to_bytes() == serial_sketch.to_bytes()
        assert_worker_was_killed(tmp_path)
