"""Table mode's validation of keys and partitions, without a broker."""

import json
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from kafka.partitioner import murmur2 as reference_murmur2

from streamproc.checkpoint import CheckpointHeader
from streamproc.config import make_config
from streamproc.errors import UserError
from streamproc.pipeline.decoders.arrow import FRAME_MAGIC
from streamproc.pipeline.decoders.debezium import TableTruncatedError
from streamproc.pipeline.modes.partitioners import compute_crc32, compute_murmur2
from streamproc.pipeline.modes.partitioning import MAX_MISPLACED_EXCESS, find_partitioner_conflict
from tests.worker.tables import IDENTITY, POINT, apply_keyed, open_temporary_shard

KEYS = [b"%d" % number for number in range(400)]
JAVA_PARTITIONS, LIBRDKAFKA_PARTITIONS = compute_murmur2(KEYS) % 4, compute_crc32(KEYS) % 4
# The index of a key that the two partitioners place differently.
AMBIGUOUS = int((JAVA_PARTITIONS != LIBRDKAFKA_PARTITIONS).argmax())


def test_murmur2_matches_the_reference_implementation():
    keys = [bytes(range(200, 200 + size)) for size in range(1, 20)]
    assert compute_murmur2(keys).tolist() == [reference_murmur2(key) & 0x7FFFFFFF for key in keys]


def test_shards_must_share_a_partitioner_and_a_key_schema():
    def find_conflict(*layouts):
        return find_partitioner_conflict(
            CheckpointHeader(IDENTITY, 0, {}, 0, partitioners=names, key_schema=schema)
            for names, schema in layouts
        )

    assert find_conflict((["a", "b"], None), (None, None), (["b"], "schema 1")) is None
    assert "different partitioners" in find_conflict((["a"], None), (["b"], None))
    assert "'schema 2'" in find_conflict((["a"], "schema 1"), (["a"], "schema 2"))


@pytest.mark.parametrize("value", [None, b'{"point": [9, 9]}'], ids=["tombstone", "upsert"])
@pytest.mark.parametrize("batch_size", [1, 7, 1000])
def test_one_record_from_another_partitioner_is_rejected(value, batch_size):
    records = [(key, POINT, partition) for key, partition in zip(KEYS[:50], JAVA_PARTITIONS, strict=False)]
    records.insert(30, (KEYS[AMBIGUOUS], value, LIBRDKAFKA_PARTITIONS[AMBIGUOUS]))
    with closing(open_temporary_shard(partition_count=4)) as shard:
        rejected = []
        for start in range(0, len(records), batch_size):
            rejected += apply_keyed(shard, *zip(*records[start : start + batch_size], strict=True))
        assert ["belongs in another partition" in reject.reason for reject in rejected] == [True]
        assert (len(shard.sketch), shard.rejected_count) == (50, 1)
        assert shard.sketch.coreset().points.max() == 1


def test_a_first_tombstone_does_not_determine_the_partitioner():
    with closing(open_temporary_shard(partition_count=4)) as shard:
        apply_keyed(shard, [KEYS[AMBIGUOUS]], [None], [LIBRDKAFKA_PARTITIONS[AMBIGUOUS]])
        assert apply_keyed(shard, KEYS, partitions=JAVA_PARTITIONS) == []
        assert len(shard.sketch) == len(KEYS)


def test_a_replay_uses_the_partitioner_of_the_checkpoint():
    with closing(open_temporary_shard(partition_count=4)) as shard:
        apply_keyed(shard, KEYS, partitions=JAVA_PARTITIONS)
        header = shard.create_header()
    with closing(open_temporary_shard(partition_count=4)) as shard:
        shard.validator.inherit_layout(header)
        assert len(apply_keyed(shard, [KEYS[AMBIGUOUS]], None, [LIBRDKAFKA_PARTITIONS[AMBIGUOUS]])) == 1
        assert apply_keyed(shard, KEYS, partitions=JAVA_PARTITIONS) == []


def test_a_lasting_change_of_partitioner_is_an_error():
    with closing(open_temporary_shard(partition_count=4)) as shard:
        apply_keyed(shard, KEYS, partitions=JAVA_PARTITIONS)
        with pytest.raises(UserError, match="producers use different partitioners"):
            for key, partition in zip(KEYS, LIBRDKAFKA_PARTITIONS, strict=True):
                apply_keyed(shard, [key], partitions=[partition])
        assert MAX_MISPLACED_EXCESS <= shard.rejected_count < 1.1 * MAX_MISPLACED_EXCESS


class LongSchemaHandler(BaseHTTPRequestHandler):
    """A Schema Registry in which every id is an Avro record with one long field."""

    def do_GET(self):
        schema = {"type": "record", "name": "Key", "fields": [{"name": "id", "type": "long"}]}
        body = json.dumps({"schema": json.dumps(schema)}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def registry_url():
    with HTTPServer(("127.0.0.1", 0), LongSchemaHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_new_key_schema_id_cannot_split_an_id(registry_url):
    config = make_config(
        {"name": "t", "mode": "table", "points": {"dim": 2}, "schema_registry": {"url": registry_url}}
    )

    def upsert_ids(shard, schema_id):
        keys = [b"\0" + schema_id.to_bytes(4) + bytes([2 * point_id]) for point_id in range(60)]
        return apply_keyed(shard, keys, partitions=compute_murmur2(keys) % 4)

    with closing(open_temporary_shard(config, 4)) as shard:
        assert upsert_ids(shard, 1) == []
        assert shard.create_header().key_schema == "schema 1"
        assert ["'schema 2'" in reject.reason for reject in upsert_ids(shard, 2)] == [True] * 60
        with pytest.raises(UserError, match=r"'schema 2'.*'schema 1'"):
            upsert_ids(shard, 2)
        assert len(shard.sketch) == 60


@pytest.mark.parametrize(
    ("key", "other_key"),
    [
        (b"17", b'"17"'),
        (b"a", b'{"id":"a"}'),
        (b'{"id":17}', b'{"id": 17}'),
        (b'{"id":17}', b'{"id":"17"}'),
        (b'{"id":17}', b'{"schema":{"type":"struct"},"payload":{"id":17}}'),
    ],
)
def test_a_second_key_encoding_is_rejected(key, other_key):
    def apply_batches(*batches, is_compacted=True):
        with closing(open_temporary_shard(is_compacted=is_compacted)) as shard:
            for keys in batches:
                apply_keyed(shard, keys)
            return shard.create_header()

    for batches in ([[key, other_key, key]], [[key], [other_key]]):
        assert apply_batches(*batches).rejected == 1
        header = apply_batches(*batches, is_compacted=False)
        assert (header.uncompactable, header.rejected) == (True, 0)
    assert not apply_batches([key], [key], is_compacted=False).uncompactable
    assert "spelled alike" in find_partitioner_conflict([apply_batches([key]), apply_batches([other_key])])
    with pytest.raises(UserError, match="spelled alike"):
        apply_batches([key], [other_key] * 2 * MAX_MISPLACED_EXCESS)


def test_malformed_json_keys_are_plain_text_and_blank_keys_are_rejected():
    with closing(open_temporary_shard(is_compacted=True)) as shard:
        assert not apply_keyed(shard, [b"17", b'5" nail', b'"open', b"{GUID}", b'"\xff"', b"nullable"])
        assert len(apply_keyed(shard, [b'{"id":null}'], [b'{"id": 1, "point": [1, 1]}'])) == 1
        assert len(shard.sketch) == 6


@pytest.mark.parametrize("first_index", [0, 1], ids=["full log", "compacted log"])
def test_a_rejected_frame_deletes_the_point_of_its_key(first_index):
    keys, values = [b"1", b"2", b"1"], [POINT, b'{"point": [2, 2]}', FRAME_MAGIC + b"many ids"]
    with closing(open_temporary_shard(is_compacted=True)) as shard:
        rejected = apply_keyed(shard, keys[first_index:], values[first_index:])
        assert [reject.offset for reject in rejected] == [2 - first_index]
        assert shard.sketch.coreset().points.tolist() == [[2, 2]]


def test_a_truncation_is_applied_on_one_partition_and_raises_on_several():
    config = make_config({"name": "t", "points": {"columns": ["x"]}, "records": {"format": "debezium"}})
    rows = [{"op": "c", "after": {"id": id_, "x": x}, "source": {}} for id_, x in [(1, 1), (2, 2), (3, "a")]]
    values = [json.dumps(change).encode() for change in [rows[0], {"op": "t", "source": {}}, *rows[1:]]]
    with closing(open_temporary_shard(config)) as shard:
        assert [reject.offset for reject in apply_keyed(shard, [None] * 4, values)] == [3]
        assert shard.sketch.coreset().points.tolist() == [[2]]
    with closing(open_temporary_shard(config, 2)) as shard, pytest.raises(TableTruncatedError):
        apply_keyed(shard, [None] * 4, values)
