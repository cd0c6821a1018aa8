"""The layouts of `store_ids` and `compact` in sketch file 1."""

import gzip
import hashlib
from pathlib import Path

import numpy as np

from sketches import Sketch

SAMPLE = Path(__file__).with_name("samples") / "sketch-1-stored-ids.gz"
IDS = ["order-1", 2, "ünïcode", None]


def build_sketch_with_ids():
    sketch = Sketch(2, store_ids=24, weighted=True, grouped=True)
    sketch.insert([[0, 1], [1, 2], [2, 3], [3, 4]], IDS, weights=[1, 2, 3, 4], groups=list("abab"))
    return sketch


def test_stored_ids_load():
    data = gzip.decompress(SAMPLE.read_bytes())
    coreset = Sketch.from_bytes(data).coreset()
    assert coreset.ids[coreset.weights.argsort()].tolist() == IDS
    assert build_sketch_with_ids().to_bytes() == data


def test_compact_tables_keep_their_bytes():
    """A sample with saturated tables would take megabytes, so its digest is frozen instead."""
    rows, sketch = np.arange(1, 100_001), Sketch(2, dtype="int32", max_k=400, compact=True)
    sketch.insert(np.stack([rows * 7_919 % 10_007, rows**2 % 1_009], axis=1), np.ma.masked_less(rows, 100))
    assert sketch.decode_items() is None
    assert hashlib.sha256(sketch.to_bytes()).hexdigest()[:32] == "33e5aa74228d16a0711ddb3b2db2f2b6"
