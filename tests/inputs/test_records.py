import numpy as np
import pyarrow as pa
import pytest

from streamproc.batches import EventBatch, RecordBatch, build_point_column
from streamproc.pipeline.decoders.arrow import TARGET_FRAME_BYTES, write_frames
from streamproc.pipeline.decoders.columns import build_table
from streamproc.pipeline.decoders.dispatch import create_decoder
from streamproc.pipeline.modes.events import apply_records, apply_table
from tests.inputs.helpers import (
    apply_values,
    build_config,
    build_sketch,
    encode_event,
    encode_frame,
    get_live_points,
)


def test_insert_update_delete():
    sketch, rejects = apply_values(
        [
            encode_event(id="a", point=[1.5, 2]),
            encode_event(op="insert", id=17, point=[5, 5], note={"ignored": True}),
            encode_event(op="update", id="a", old=[1.5, 2], point=[3, 4]),
            encode_event(op="DELETE", id="17", point=[5, 5]),
            encode_event(point=[0, 1]),
        ]
    )
    assert not rejects and sketch == build_sketch([[3, 4], [0, 1]], ["a", None])


def test_named_columns_in_json_and_frames():
    rows = [{"id": 1, "y": 2.0, "x": 1.0, "op": None, "old": None}]
    rows.append({"id": 1, "y": 4.0, "x": 3.0, "op": "update", "old": {"y": 2.0, "x": 1.0}})
    for values in ([encode_event(**row) for row in rows], [encode_frame(pa.Table.from_pylist(rows))]):
        sketch, rejects = apply_values(values, columns=["x", "y"])
        assert not rejects and sketch == build_sketch([[3, 4]], [1])


@pytest.mark.parametrize("dim", [1, 2, 15, 16, 300])
def test_json_gives_the_exact_coordinates(dim):
    X = np.random.default_rng(dim).normal(size=(200, dim))
    X[::3] = np.rint(X[::3])
    points = [[int(value) if value.is_integer() else value for value in row] for row in X.tolist()]
    sketch, rejects = apply_values(
        [encode_event(id=i, point=point) for i, point in enumerate(points)], dim=dim
    )
    assert not rejects and sketch == build_sketch(X, range(200), dim=dim)


@pytest.mark.parametrize("ids", [[2**53, 2**53 + 1], [2**53 + 1, "a"], [2**64 + 1, 2**63], [None, 2**60 + 1]])
def test_large_ids_stay_exact(ids):
    sketch, rejects = apply_values([encode_event(id=id_, point=[1, 1]) for id_ in ids])
    assert not rejects and sketch == build_sketch([[1, 1]] * 2, ids)


INVALID_RECORDS = [
    (b'{"point": [NaN, 1]}', "NaN"),
    (b'{"point": [Infinity, 1]}', "Infinity"),
    (b'{"point": [1e999, 1]}', "out of range"),
    (encode_event(point=[1, 2, 3]), "wrong dimension"),
    (encode_event(point=[1]), "wrong dimension"),
    (encode_event(point=[1.5, 2]), "lattice"),
    (encode_event(point=[1025, 2]), "lattice"),
    (encode_event(point=[True, 2]), "bool"),
    (encode_event(point=["1", 2]), "str"),
    (encode_event(op="upsert", point=[1, 2]), "upsert"),
    (encode_event(op="delete", id=3), "point"),
    (encode_event(op="update", point=[1, 2]), "`old` is missing"),
    (encode_event(op="update", old=[0.5, 2], point=[1, 2]), "old point"),
    (encode_event(op="update", old=[1, 2], point=[0.5, 2]), "lattice"),
    (encode_event(old=[1, 2], point=[3, 4]), "without an `op`"),
    (encode_event(id=1.5, point=[1, 2]), "id"),
    (b'{"point": [1, 2]', "not valid JSON"),
    (b'{"point": [1, 2]}\n{"point": [1, 2]}', "not valid JSON"),
    (b'{"id": "\xff", "point": [1, 2]}', "not valid JSON"),
    (b'{"id": "\\ud800", "point": [1, 2]}', "not valid JSON"),
    (b'{"a":' * 100_000, "not valid JSON"),
    (b"", "empty"),
    (None, "empty"),
    (b"\xff\xff\xff\xff", "malformed Arrow"),
    (encode_frame({"point": [[1.0, 2.0]]})[:-20], "malformed Arrow"),
    (encode_frame({"point": [[np.nan, 2.0]]}), "NaN"),
    (encode_frame({"point": [[np.inf, 2.0]]}), "infinite"),
    (encode_frame({"point": [[None, 2.0]]}), "NaN"),
    (encode_frame({"point": [[1.0, 2.0, 3.0]]}), "wrong dimension"),
    (encode_frame({"point": build_point_column(np.ones((1, 3)))}), "wrong dimension"),
    (encode_frame({"point": [["a", "b"]]}), "unsupported type"),
    (encode_frame({"point": [[1, 2]], "id": [1.5]}), "`id`"),
    (encode_frame({"point": [[1, 2]], "op": [1]}), "`op`"),
    (encode_frame({"x": [1]}), "no column `point`"),
]


@pytest.mark.parametrize(("value", "cause"), INVALID_RECORDS, ids=range(len(INVALID_RECORDS)))
def test_invalid_record_is_rejected_with_its_cause(value, cause):
    sketch, rejects = apply_values(
        [encode_event(point=[7, 7]), value, encode_event(point=[8, 8])], dim=2, delta=1024
    )
    assert [reject.index for reject in rejects] == [1] and cause in rejects[0].reason
    assert sketch == build_sketch([[7, 7], [8, 8]], dim=2, delta=1024)


def test_records_that_parse_only_together_are_each_rejected():
    sketch, rejects = apply_values([b'{"point": [1,', b"2]}", b'{"point": [1, 2], "a": [', b"{}]}"])
    assert len(rejects) == 4 and sketch == build_sketch()


def test_result_does_not_depend_on_batch_boundaries():
    rng = np.random.default_rng(0)
    values = [encode_event(id=[i, str(i), None][i % 3], point=[i % 1000, 3]) for i in range(9000)]
    values += [value for value, _ in INVALID_RECORDS] * 3 + [
        encode_frame({"point": [[i, 1], [-1, 1]]}) for i in range(5)
    ]
    values = [values[i] for i in rng.permutation(len(values))]
    unbatched, rejects = apply_values(values, dim=2, delta=1024)
    batched, config = build_sketch(dim=2, delta=1024), build_config({"dim": 2, "delta": 1024})
    batched_rejects = []
    for start in range(0, len(values), 37):
        batched_rejects += [
            (start + i, reason)
            for i, reason in apply_records(batched, RecordBatch(values[start : start + 37]), config)
        ]
    assert (
        batched == unbatched and batched_rejects == rejects and len(rejects) == 3 * len(INVALID_RECORDS) + 5
    )


@pytest.mark.parametrize("compression", [None, "zstd", "lz4"])
@pytest.mark.parametrize(
    "point", [pa.list_(pa.float32(), 2), pa.list_(pa.float64()), pa.large_list(pa.int16())], ids=str
)
@pytest.mark.parametrize(
    "text", [pa.string(), pa.string_view(), pa.dictionary(pa.int32(), pa.string())], ids=str
)
def test_frames_accept_all_list_text_and_compression_types(point, text, compression):
    columns = {
        "op": pa.array(["insert", None, "delete"], text),
        "id": pa.array(["a", "a long id, not inlined", "a"], text),
        "point": pa.array([[1, 2], [3, 4], [1, 2]], point),
        "other": [{"a": b"b"}] * 3,
    }
    sketch, rejects = apply_values([encode_frame(columns, compression=compression)])
    assert not rejects and sketch == build_sketch([[3, 4]], ["a long id, not inlined"])


def test_frame_drops_only_its_invalid_rows():
    columns = {"point": [[1, 2], None, [3], [5, 6]], "id": [1, 2, 3, 4]}
    sketch, (reject,) = apply_values([encode_frame(columns)])
    assert "2 of the frame's 4 rows" in reject.reason and sketch == build_sketch([[1, 2], [5, 6]], [1, 4])
    from_table, config = build_sketch(), build_config()
    assert [row for row, _ in apply_table(from_table, pa.table(columns), config)] == [
        1,
        2,
    ] and from_table == sketch


def test_merged_frames_give_the_results_of_separate_frames():
    def encode_small_frame(points, ids, data_type="int64"):
        return encode_frame(
            {"point": pa.array(points, pa.list_(pa.float64())), "id": pa.array(ids, data_type)}
        )

    values = [
        encode_small_frame([[1, 1]], [1]),
        encode_small_frame([], []),
        encode_small_frame([[2, 2], [3], [4, 4]], [2, 3, None]),
        encode_small_frame([None], [5]),
        encode_small_frame([[6, 6]], [None], "float64"),
        encode_small_frame([[7, 7]], [7.5], "float64"),
        encode_event(id=8, point=[8, 8]),
        encode_small_frame([[9, 9]], [9]),
        *[encode_frame({"x": [1]})] * 2,
    ]
    sketch, rejects = apply_values(values)
    assert sketch == build_sketch([[n, n] for n in (1, 2, 4, 6, 8, 9)], [1, 2, None, None, 8, 9])
    assert [reject.index for reject in rejects] == [2, 3, 5, 8, 9]
    assert all(apply_values([values[index]])[1] == [(0, reason)] for index, reason in rejects)


def test_small_frames_that_declare_huge_contents_are_refused():
    repeated = pa.DictionaryArray.from_arrays(np.zeros(10_000, np.int8), ["x" * 100_000])
    oversized = [
        encode_frame({"point": build_point_column(np.zeros((5_000_000, 2)))}, compression="zstd"),
        encode_frame({"point": pa.Array.from_buffers(pa.null(), 2**30, [None])}),
        encode_frame({"point": build_point_column(np.zeros((10_000, 2))), "id": repeated}),
    ]
    sketch, rejects = apply_values(oversized)
    assert all(len(frame) < 1e6 for frame in oversized)
    assert ["limit" in reject.reason for reject in rejects] == [True] * 3 and sketch == build_sketch()


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_corrupt_frames_never_raise(compression):
    columns = {
        "op": pa.array(["insert", "update"]).dictionary_encode(),
        "id": pa.array(["a", "a long id, not inlined"], pa.string_view()),
        "point": [[1.0, 2.0], [3.0, 4.0]],
        "old": build_point_column(np.ones((2, 2))),
    }
    valid = np.frombuffer(encode_frame(columns, compression=compression), np.uint8)
    rng = np.random.default_rng(0)
    corrupt = np.tile(valid, (1500, 1))
    corrupt[np.arange(1500), rng.integers(4, len(valid), 1500)] = rng.choice([0, 1, 2, 8, 64, 127, 255], 1500)
    _, rejects = apply_values([row.tobytes() for row in corrupt])
    assert 100 < len(rejects) < 1500


@pytest.mark.parametrize("column", ["old", "op", "id"])
@pytest.mark.parametrize(
    "data_type", [pa.struct({"name": pa.int8()}), pa.list_(pa.field("name", pa.int8()))], ids=str
)
def test_non_utf8_field_name_does_not_raise(column, data_type):
    columns = {
        "x": [1],
        "op": ["update"],
        column: pa.array([[1] if pa.types.is_list(data_type) else (1,)], data_type),
    }
    sketch, rejects = apply_values([encode_frame(columns).replace(b"name", b"\xffame")], columns=["x"])
    assert sketch.count == 0 and len(rejects) == (column != "old" or pa.types.is_struct(data_type))


def test_written_frames_fit_the_size_limit_and_round_trip():
    X = np.random.default_rng(0).normal(size=(60_000, 2))
    ids = [f"{i}" + "x" * 2000 * (i < 1000) for i in range(len(X))]
    rows, frames = zip(*write_frames(pa.table({"point": build_point_column(X), "id": ids})), strict=True)
    assert sum(rows) == len(X) and max(map(len, frames)) <= TARGET_FRAME_BYTES
    assert apply_values(list(frames)) == (build_sketch(X, ids), [])


def test_merged_frames_report_rows_within_each_frame():
    values = [encode_frame({"point": points}) for points in ([[1.0, 1], [2, 2]], [[3.0, 3], [np.inf, 4]])]
    (part,) = create_decoder(build_config()).decode_batch(RecordBatch(values)).parts
    assert part.record_indices.tolist() == [0, 0, 1, 1] and part.compute_frame_rows().tolist() == [0, 1, 0, 1]
    [(index, reason)] = apply_values(values)[1]
    assert index == 1 and "1 of the frame's 2 rows" in reason and "row 1:" in reason


def test_json_events_load_no_column_but_the_values():
    def load_column():
        raise AssertionError("a lazy column was loaded")

    records, sketch = RecordBatch([encode_event(point=[1, 2])] * 3, *[load_column] * 5), build_sketch()
    assert not apply_records(sketch, records.take([0, 2]), build_config()) and sketch.count == 2


def test_lists_follow_the_configured_order_of_latitude_and_longitude():
    points = {"columns": ["lat", "lon"], "metric": "haversine"}
    values = [encode_event(lat=60, lon=1), encode_frame({"point": [[61, 2]]})]
    assert get_live_points(apply_values(values, **points)[0]) == [[1, 60], [2, 61]]
    table = build_table(EventBatch(np.array([[2.0, 61.0]])), build_config(points))
    assert table["point"].to_pylist() == [[61, 2]]
