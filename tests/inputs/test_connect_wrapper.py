"""Events inside Kafka Connect's `schema` and `payload` wrapper."""

import pytest

from tests.inputs.helpers import apply_log, apply_values, build_sketch, encode_event, get_live_points

XY = {"columns": ["x", "y"]}


def wrap_event(payload, *fields):
    return encode_event(schema={"type": "struct", "fields": fields}, payload=payload)


def build_decimal_field(name, scale):
    return {"field": name, "type": "bytes", "parameters": {"scale": str(scale)}}


@pytest.mark.parametrize("options", [{}, {"fill": [0, 0]}])
@pytest.mark.parametrize("step", [1, -1])
def test_wrapped_and_plain_events_share_a_topic(options, step):
    values = [
        wrap_event({"id": 1, "x": 1.5, "y": 2.0}),
        wrap_event({"op": "update", "id": 1, "x": 3, "y": 4, "old": {"x": 1.5, "y": 2}}),
        encode_event(id=2, x=5, y=6, payload="an unused field"),
    ]
    assert apply_values(values[::step], **XY, **options) == (build_sketch([[3, 4], [5, 6]], [1, 2]), [])


def test_invalid_payload_is_rejected_with_its_own_cause():
    _, [(index, reason)] = apply_values([wrap_event({"x": 1, "y": 2}), wrap_event({"x": 1})], **XY)
    assert index == 1 and "`y`" in reason


def test_binary_decimals_take_their_scale_from_the_schema():
    fields = [build_decimal_field("id", 0), build_decimal_field("x", 2)]
    fields.append({"field": "at", "type": "struct", "fields": [build_decimal_field("y", 1)]})
    value = wrap_event({"id": "IAAAAAAAAQ==", "x": "BNI=", "at": {"y": "+y4="}}, *fields)
    assert apply_values([value], columns=["x", "at.y"]) == (build_sketch([[12.34, -123.4]], [2**53 + 1]), [])


def test_wrapped_upserts_and_null_payloads_in_table_mode():
    log = [(b"3", encode_event(x=3, y=3))]
    log += [(wrap_event({"id": i}), wrap_event({"id": i, "x": i, "y": 0})) for i in (1, 2)]
    sketch, rejects = apply_log([*log, (wrap_event({"id": 1}), wrap_event(None))], XY)
    assert not rejects and get_live_points(sketch) == [[2, 0], [3, 3]]


def test_configured_paths_may_start_with_payload():
    sketch, rejects = apply_values([wrap_event({"x": 1, "y": 2})], columns=["payload.x", "payload.y"])
    assert not rejects and get_live_points(sketch) == [[1, 2]]
