"""The frozen samples of backup format 1. Each holds the points "a" and 7, and clustering 5."""

import hashlib
import io
from contextlib import ExitStack
from pathlib import Path

import msgspec
import pytest

from sketches import Sketch
from streamproc.admin.backup_format import MAGIC, BackupReader, WindowRecord
from streamproc.admin.restore import create_shard_headers, require_same_settings
from streamproc.admin.table_transfer import load_table_shards
from streamproc.config import make_config
from streamproc.errors import UserError
from streamproc.protocol import decode_clustering
from tests.worker.tables import apply_keyed

SAMPLES = Path(__file__).parent / "samples"


def build_config(mode, **settings):
    return make_config({"name": "t", "mode": mode, "points": {"dim": 2}, **settings})


def open_sample(mode, **settings):
    backup = BackupReader(io.BytesIO((SAMPLES / f"backup-1-{mode}").read_bytes()), "sample")
    require_same_settings(build_config(mode, **settings), backup)
    (record,) = map(decode_clustering, backup.read_blocks(backup.manifest.clusterings))
    assert (record.sequence, record.next_id, record.clusters[0].id) == (5, 4, 3)
    assert (backup.manifest.offsets[0], backup.manifest.count, len(backup.manifest.anchors[0].digests)) == (
        2,
        2,
        2,
    )
    return backup


def build_expected_sketch():
    sketch = Sketch(2)
    sketch.insert([[1, 2], [3, 4]], ids=["a", 7])
    return sketch


def test_events_sample_holds_the_sketch():
    backup = open_sample("events")
    assert list(backup.read_blocks(backup.manifest.shards[0].blocks)) == [build_expected_sketch().to_bytes()]


def test_table_sample_holds_the_index():
    backup = open_sample("table")
    headers = create_shard_headers(backup.manifest, backup.manifest.identity, {0: 2}, is_same_log=True)
    with ExitStack() as stack:
        shard = next(load_table_shards(build_config("table"), backup, headers, 1, 0.0, stack))
        assert (shard.sketch, shard.offsets) == (build_expected_sketch(), {0: 2})
        assert apply_keyed(shard, [b"a"], [None]) == []
        assert len(shard.sketch) == 1


def test_window_sample_holds_the_records():
    backup = open_sample("window", window="1h")
    (block,) = backup.read_blocks(backup.manifest.shards[0].blocks)
    records = msgspec.msgpack.decode(block, type=list[WindowRecord])
    assert [record[1:] for record in records] == [
        (0, 0, b"a", b'{"id": "a", "point": [1, 2]}', None),
        (0, 1, b"7", b'{"id": 7, "point": [3, 4]}', None),
    ]
    assert records[0].timestamp == backup.manifest.anchors[0].timestamp


@pytest.mark.parametrize(
    ("mode", "settings", "message"),
    [
        ("events", {"points": {"dim": 2, "max_k": 30}}, r"\[points\] max_k is not set in the backup and 30"),
        ("table", {"key_by": "city"}, 'key_by is not set in the backup and "city"'),
        ("window", {"window": "40000d"}, 'window is .* and "40000d"'),
    ],
)
def test_other_settings_are_refused_by_name(mode, settings, message):
    with pytest.raises(UserError, match=message):
        open_sample(mode, **settings)


def test_any_changed_or_missing_byte_is_detected():
    data = (SAMPLES / "backup-1-table").read_bytes()
    for index in range(len(data)):
        for damaged in (
            data[:index],
            data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :],
            data + b"\n",
        ):
            with pytest.raises(UserError, match="damaged"):
                BackupReader(io.BytesIO(damaged), "sample")


def test_newer_format_asks_for_an_upgrade():
    data = MAGIC + b"\2\0" + bytes(8)
    with pytest.raises(UserError, match=r"format 2.*upgrade"):
        BackupReader(io.BytesIO(data + hashlib.sha256(data).digest()), "sample")
