import json
import math

import jsonschema
import pytest

from streamproc import protocol
from streamproc.protocol import Answer, BadQuery, Clustering, CurvePoint, Query, Refusal, Rejected
from streamproc.results import result_of
from streamproc.schemas import schema
from tests.web.conftest import make_record


def test_query_round_trip():
    query = protocol.decode_query(b'{"request_id": "r1", "k": 8, "offsets": {"0": 5}}')
    assert query == Query("r1", {0: 5}, k=8) == protocol.decode_query(protocol.encode(query))


@pytest.mark.parametrize(
    ("value", "request_id"),
    [
        (None, None),
        (b"\xff", None),
        (b'{"a":' * 100_000, None),
        (b'{"k": 3}', None),
        (b'{"request_id": "r", "k": 0}', "r"),
        (b'{"request_id": "r", "objective": "best"}', "r"),
        (b'{"request_id": "r", "K": 3}', "r"),
    ],
    ids=range(7),
)
def test_invalid_query_keeps_its_request_id(value, request_id):
    with pytest.raises(BadQuery) as caught:
        protocol.decode_query(value)
    assert caught.value.request_id == request_id


def test_answers_and_refusals_decode_to_their_types():
    clustering = Clustering(
        stream="s", sequence=1, objective="k-median", k=2, points=0, cost=0.0, cost_interval=(0.0, 0.0),
        exact=True, coreset_size=0, clusters=[], offsets={0: 3},
    )  # fmt: skip
    for answer in (Answer.from_clustering(clustering, "r"), Refusal("r", "no")):
        assert protocol.decode_answer(protocol.encode(answer)) == answer
    record = json.loads(protocol.encode(clustering))
    assert record["offsets"] == {"0": 3} and record["time"].endswith("Z") and record["warnings"] == []


def test_rejected_record_holds_an_escaped_prefix():
    record = protocol.decode_rejected(
        protocol.encode(Rejected.from_record("why", 1, 2, b"\xff" + b"a" * 10**6))
    )
    assert record.value.startswith("\\xffaaa") and len(record.value) < 2000


def test_open_ended_interval_is_null_in_json_and_infinite_in_python():
    interval = (87.0, math.inf)
    clustering = make_record([(0, 0)], cost_interval=interval, curve=[CurvePoint(1, 90.0, interval)])
    value = protocol.encode(clustering)
    fields = json.loads(value)
    assert fields["cost_interval"] == fields["curve"][0]["cost_interval"] == [87, None]
    jsonschema.validate(fields, schema("clustering"))
    assert protocol.decode_clustering(value) == clustering
    assert result_of(protocol.decode_clustering(value)).cost_interval == interval
    answer = Answer.from_clustering(clustering, "r")
    assert protocol.decode_answer(protocol.encode(answer)) == answer


def test_representative_with_null_coordinates_decodes_as_missing():
    fields = json.loads(protocol.encode(make_record([(0, 0)])))
    fields["clusters"][0]["representative"] = [None, None]
    assert protocol.decode_clustering(json.dumps(fields).encode()).clusters[0].representative is None


def test_find_latest_clustering_skips_tombstones_and_invalid_records():
    newer, older = make_record([], sequence=2), make_record([], sequence=1)
    values, skipped = [None, b"junk", protocol.encode(newer), protocol.encode(older)], []
    found = protocol.find_latest_clustering(
        range(4), values.__getitem__, lambda index, _: skipped.append(index)
    )
    assert (found, skipped) == ((newer, 2), [1])
    assert protocol.find_latest_clustering(range(2), values.__getitem__) is None
