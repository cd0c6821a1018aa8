"""The checkpoint format and the two checkpoint stores."""

import time

import msgspec
import numpy as np
import pytest

from streamproc.checkpoint import (
    Checkpoint,
    CheckpointHeader,
    StreamIdentity,
    decode_checkpoint,
    encode_checkpoint,
)
from streamproc.config import load_config
from streamproc.errors import CorruptCheckpointError, UserError
from streamproc.kafka.scan import fetch_watermarks, open_scan_consumer
from streamproc.kafka.topics import prepare_topics
from streamproc.pipeline.persistence.chunks import CHUNK_BYTES
from streamproc.pipeline.persistence.directory_store import DirectoryStore
from streamproc.pipeline.persistence.topic_store import TopicStore


def create_checkpoint(offset, size=100):
    header = CheckpointHeader(StreamIdentity("fingerprint", 1, "cluster", "topic"), 0, {0: offset, 2: 7}, 3)
    return Checkpoint(header, np.random.default_rng(offset).bytes(size))


def test_truncated_or_altered_checkpoint_is_detected():
    data = encode_checkpoint(create_checkpoint(5))
    assert decode_checkpoint(data) == create_checkpoint(5)
    for index in range(len(data)):
        with pytest.raises(CorruptCheckpointError):
            decode_checkpoint(data[:index])
        with pytest.raises(UserError):
            decode_checkpoint(data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :])


def test_frozen_table_header_keeps_its_optional_keys():
    frozen = (
        b'{"lineage":{"fingerprint":"f","shards":1,"cluster_id":"","topic_id":"","window":0.0},"shard":0,'
        b'"offsets":{"0":9},"rejected":0,"partitioners":["crc32 mod 4"],"key_schema":"schema 7",'
        b'"start_offsets":{"0":2}}'
    )
    header = msgspec.json.decode(frozen, type=CheckpointHeader)
    assert (header.key_schema, header.start_offsets) == ("schema 7", {0: 2})
    assert frozen in encode_checkpoint(Checkpoint(header, b""))


def test_newer_format_is_an_error_and_not_skipped():
    data = encode_checkpoint(create_checkpoint(5))
    with pytest.raises(UserError, match="format 3") as error:
        decode_checkpoint(data[:4] + b"\x03" + data[5:])
    assert not isinstance(error.value, CorruptCheckpointError)


def test_directory_store_keeps_two_checkpoints_and_falls_back(tmp_path):
    store = DirectoryStore(tmp_path / "state")
    assert store.load(0) is None
    for offset in (1, 2, 30):
        store.save(create_checkpoint(offset))
    assert store.load(0) == create_checkpoint(30) and store.load(1) is None
    older, newest = sorted((tmp_path / "state").iterdir())
    assert newest.stat().st_mode & 0o077 == 0
    newest.write_bytes(newest.read_bytes()[:-1])
    assert store.load(0) == create_checkpoint(2)
    older.write_bytes(b"")
    with pytest.raises(UserError, match=r"every checkpoint of shard 0 .* is corrupt.*use another directory"):
        store.load(0)


@pytest.mark.kafka
def test_topic_store_chunks_trims_and_falls_back(stream):
    config = load_config(stream.config)
    prepare_topics(config)
    store, size = TopicStore(config), 11 * CHUNK_BYTES + 5
    assert store.load(0) is None
    for offset in (1, 2, 3, 4):
        store.save(create_checkpoint(offset, size))
    with open_scan_consumer(config) as consumer:
        # A trim may end after its save. It leaves two checkpoints, of twelve chunks and a manifest each.
        while (watermarks := fetch_watermarks(consumer, config.topics.state, 0))[0] < 2 * 13:
            time.sleep(0.05)
    assert watermarks == (2 * 13, 4 * 13)

    stream.send_records("state", [b"from a writer that crashed"] * 70, key=b"abc/0")
    assert TopicStore(config).load(0) == create_checkpoint(4, size)
    stream.send_records(
        "state", [b"{", b'{"version": 1, "sha256": "abc", "first_offset": 0}'], key=b"manifest"
    )
    assert TopicStore(config).load(0) == create_checkpoint(4, size)
