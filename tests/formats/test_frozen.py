"""Files in released formats must always load completely. Never rewrite a sample: add one for a new version.

Each holds points that are a formula of their row number, so a sample also pins every hash and table size:
deleting those points from it must leave nothing. The table's index has its sample in tests/table.
"""

import gzip
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pytest

from sketches import Sketch
from streamproc import checkpoint
from streamproc.config import make_config
from streamproc.embedded import run_embedded
from streamproc.pipeline.persistence.topic_store import Manifest

SAMPLES = Path(__file__).parent / "samples"
# By name: the row count, whether rows have ids, and the options. Samples with thousands of rows contain tables.
SKETCHES = {
    "tables": (9_000, True, {"dtype": "float32"}),
    "votes": (9_000, False, {"delta": 10_006}),
    "float64": (9_000, True, {"origin": [5, 5], "scale": [2, 3]}),
    "weights-and-groups": (
        13_000,
        True,
        {"dtype": "float16", "metric": "cosine", "weighted": True, "grouped": True},
    ),
    "list": (50, True, {"seed": 7, "columns": ["x", "y"]}),
    "projected": (50, False, {"project": 1}),
    "telescoping": (300, True, {"delta": 10_006, "method": "telescoping"}),
    "heavy-cells": (300, True, {"delta": 10_006, "method": "heavy-cells"}),
}
CONFIG = {"name": "frozen", "points": {"columns": ["x", "y"]}, "clustering": {"k": 2}}
ROWS = pa.table({"id": ["a", "b", "c", "d"], "x": [0.0, 1.0, 9.0, None], "y": [0.0, 0.0, 0.0, 0.0]})


def create_sample_input(name):
    count, with_ids, options = SKETCHES[name]
    rows = np.arange(1, count + 1)
    arguments = {"X": np.stack([rows * 7_919 % 10_007, rows**2 % 1_009 + 1], axis=1)}
    if with_ids:
        arguments["ids"] = [row if row % 2 else f"order-{row}" for row in rows.tolist()]
    if options.get("weighted"):
        arguments |= {"weights": 1 + rows % 7 / 8, "groups": np.array(["f", "m", "x" * 40])[rows % 3]}
    return arguments, Sketch(2, max_k=10, **options)


@pytest.mark.parametrize("name", SKETCHES)
def test_sketch_file_loads_completely(name):
    data = gzip.decompress((SAMPLES / f"sketch-1-{name}.gz").read_bytes())
    (arguments, expected), stored = create_sample_input(name), Sketch.from_bytes(data)
    expected.insert(**arguments)
    assert len(stored) == len(arguments["X"])
    assert stored.to_bytes() == expected.to_bytes() == data
    assert stored.cluster(3).cost == expected.cluster(3).cost
    stored.delete(**arguments)
    assert stored == create_sample_input(name)[1]


def test_worker_resumes_from_a_checkpoint(tmp_path):
    (sample,) = SAMPLES.glob("shard-0-*.checkpoint")
    (tmp_path / sample.name).write_bytes(sample.read_bytes())
    covered = ROWS.set_column(1, "x", pa.array([5.0] * 4))  # skipped, so the result comes from the checkpoint
    result = run_embedded(make_config(CONFIG), [covered], store=tmp_path)
    assert (result.points, result.rejected, result.cost) == (3, 1, pytest.approx(1))


def test_state_topic_manifest_is_readable():
    manifest = msgspec.json.decode((SAMPLES / "manifest-1.json").read_bytes(), type=Manifest)
    (sample,) = SAMPLES.glob("shard-0-*.checkpoint")
    assert (manifest.version, manifest.first_offset) == (1, 12)
    assert manifest.header == checkpoint.decode_checkpoint(sample.read_bytes()).header
