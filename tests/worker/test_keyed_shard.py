"""A shard with `key_by` in events mode, and its frozen checkpoints."""

import shutil
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa

from sketches import KeyedSketch
from sketches.limits import MAX_KEY_BYTES, MAX_KEYS
from streamproc.batches import EventBatch
from streamproc.config import make_config
from streamproc.pipeline.modes.embedded import open_embedded_shard
from streamproc.pipeline.persistence.chunks import Manifest
from streamproc.pipeline.persistence.directory_store import DirectoryStore

SAMPLES = Path(__file__).parents[1] / "formats" / "samples" / "checkpoint-2"
CONFIG = make_config({"name": "frozen", "key_by": "city", "points": {"columns": ["x", "y"]}})
# The samples are a full checkpoint after the first batch, and a delta after the second.
SAMPLE_BATCHES = [
    [("insert", "a", 0.0, "Berlin"), ("insert", "b", 1.0, "Köln"), ("insert", "c", 2.0, "Oslo")],
    [("delete", "c", 2.0, "Oslo"), ("insert", "d", 3.0, "Berlin"), ("insert", "e", 4.0, None)],
]


def build_table(rows):
    return pa.Table.from_pylist(
        [{"op": op, "id": id_, "x": x, "y": 0.0, "city": city} for op, id_, x, city in rows]
    )


def test_shard_resumes_from_the_frozen_chain(tmp_path):
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)
    store = DirectoryStore(tmp_path)
    shard, expected = open_embedded_shard(CONFIG, tmp_path, store), KeyedSketch(2, columns=["x", "y"])
    expected.insert([[0, 0], [1, 0], [3, 0]], ["a", "b", "d"], keys=["Berlin", "Köln", "Berlin"])
    assert shard.sketch == expected
    assert (shard.offsets, shard.rejected_count) == ({0: 6}, 1)

    manifest, delta = (
        msgspec.json.decode((SAMPLES / "manifest.json").read_bytes(), type=Manifest),
        store.load(0),
    )
    assert (manifest.version, manifest.first_offset, manifest.full_offset) == (2, 14, 12)
    assert (manifest.header, manifest.link, delta.removed_keys) == (delta.header, delta.link, ("Oslo",))


def test_rows_past_the_key_limits_are_rejected_and_others_are_applied():
    shard = open_embedded_shard(CONFIG, None, None)
    keys = pa.array(np.arange(MAX_KEYS - 1)).cast(pa.large_string())
    assert shard.apply_rows(EventBatch(np.zeros((len(keys), 2)), partition_keys=keys)) == []

    cities = ["x" * (MAX_KEY_BYTES + 1), "last", "excess", "7", "last"]
    rejects = shard.apply_rows(build_table([("insert", city[:4], 1.0, city) for city in cities]))
    assert [reject.offset - len(keys) for reject in rejects] == [0, 2]
    assert f"{MAX_KEY_BYTES:,}" in rejects[0].reason and f"{MAX_KEYS:,}" in rejects[1].reason
    assert shard.sketch.get_counts(["7", "last"]) == {"7": 2, "last": 2} and len(shard.sketch) == MAX_KEYS

    update = {"op": "update", "x": 5.0, "y": 5.0, "city": "excess", "old": {"x": 0.0, "y": 0.0, "city": "8"}}
    assert len(shard.apply_rows(pa.Table.from_pylist([update]))) == 1
    assert "8" in shard.sketch and "excess" not in shard.sketch
    shard.close()
