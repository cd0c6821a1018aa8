"""Labels under rules, keys and expiry, without a broker."""

import json
from contextlib import closing
from unittest.mock import Mock

import pytest

from streamproc.batches import RecordBatch
from streamproc.config import make_config
from streamproc.pipeline.sinks.label_clusterings import LabelModel
from streamproc.pipeline.sinks.label_index import LabelIndex
from streamproc.pipeline.sinks.label_records import build_label_chunks, encode_labels
from tests.web.conftest import make_record

MODELS = {
    "a": LabelModel(make_record([(0, 0), (9, 9)], [1, 2], sequence=5)),
    "b": LabelModel(make_record([(0, 0)], [7], sequence=6)),
}
RULES = {"where": {"status": ["open", "accepted"]}, "delete_when": {"type": "cancelled"}}
STREAM = {"name": "t", "key_by": "city", "points": {"dim": 2}}
TABLE = make_config(STREAM | {"mode": "table", "window": "10s", "records": RULES | {"timestamp": "ts"}})
OPEN = {"status": "open", "city": "a", "point": [9, 9]}


def build_chunks(config, events):
    return build_label_chunks(RecordBatch([json.dumps(event).encode() for event in events]), config, MODELS)


def summarize_records(records, fields=("key", "cluster")):
    return [(int(id_), value and tuple(map(json.loads(value).get, fields))) for id_, value, *_ in records]


def apply_events(index, events, cutoff_ms=-1):
    return [record for chunk in build_chunks(TABLE, events) for record in index.apply_chunk(chunk, cutoff_ms)]


def build_messages(records):
    return [
        Mock(**{"key.return_value": key, "value.return_value": value, "headers.return_value": headers})
        for key, value, headers in records
    ]


@pytest.fixture
def index():
    with closing(LabelIndex(TABLE, {0}, [])) as index:
        yield index


def test_events_follow_the_rules_and_use_their_keys_clustering():
    events = [
        OPEN | {"id": 1, "status": "draft"},
        OPEN | {"id": 2},
        OPEN | {"id": 2, "op": "update", "city": "b", "old": {"point": [9, 9], "city": "a"}},
        OPEN | {"id": 3, "city": "emptied"},
        OPEN | {"id": 4, "city": None},
        OPEN | {"id": 5, "type": "cancelled"},
    ]
    (chunk,) = build_chunks(make_config(STREAM | {"records": RULES}), events)
    assert summarize_records(encode_labels(chunk), ("key", "cluster", "sequence")) == [
        (2, ("a", 2, 5)),
        (2, ("b", 7, 6)),
        (3, ("emptied", None, 0)),
        (5, None),
    ]


def test_lifecycle_record_renews_or_moves_a_label(index):
    events = [
        OPEN | {"id": 1, "ts": 100},
        {"id": 1, "ts": 105, "status": "accepted"},
        {"id": 2, "ts": 105, "status": "accepted"},
        {"id": 1, "ts": 106, "status": "accepted", "city": "b"},
        {"id": 1, "ts": 107, "status": "delivered"},
    ]
    assert summarize_records(apply_events(index, events), ("key", "cluster", "expires")) == [
        (1, ("a", 2, "1970-01-01T00:01:50Z")),
        (1, ("a", 2, "1970-01-01T00:01:55Z")),
        (1, ("b", None, "1970-01-01T00:01:56Z")),
        (1, None),
    ]


def test_restored_index_ignores_older_records_and_expires_each_label_once(index):
    events = [OPEN | {"id": id_, "ts": 100 * id_} for id_ in (1, 2, 3)] + [
        {"id": 3, "ts": 301, "type": "cancelled"}
    ]
    messages = build_messages(apply_events(index, events))
    assert messages[0].headers() == [("event-v1", b"[100000,0]")]
    with closing(LabelIndex(TABLE, {0}, messages)) as restored:
        assert not apply_events(restored, [OPEN | {"id": 2, "ts": 199}, OPEN | {"id": 3, "ts": 300}])
        assert not apply_events(restored, [OPEN | {"id": 4, "ts": 50}], cutoff_ms=100_000)
        assert summarize_records(restored.expire_labels(100_000)) == [(1, None)]
        assert summarize_records(restored.expire_labels(400_000)) == [(2, None)]
        assert not list(restored.expire_labels(500_000))


def test_late_lifecycle_record_renews_an_expired_label_within_one_window(index):
    apply_events(index, [OPEN | {"id": 1, "ts": 100}, OPEN | {"id": 2, "ts": 100}])
    with closing(LabelIndex(TABLE, {0}, build_messages(index.expire_labels(101_000)))) as restored:
        events = [{"id": 1, "ts": 109, "status": "accepted"}, {"id": 2, "ts": 110, "status": "accepted"}]
        for each in (index, restored):
            assert summarize_records(apply_events(each, events)) == [(1, ("a", 2))]
