"""File formats, number formats, missing values and error locations."""

import bz2
import gzip
import io
from contextlib import closing

import numpy as np
import pyarrow as pa
import pytest

from sketches import Sketch
from streamproc.batches import EventBatch, Operation
from streamproc.config import Config
from streamproc.config_tables import PointSettings
from streamproc.errors import UserError
from streamproc.files import arrays, arrow_tables, blocks
from streamproc.files.events import MissingValueCounts, build_event_batches
from streamproc.files.format_detection import open_source
from streamproc.files.source import ReadOptions, RowBatch, SourceLocation
from streamproc.files.spool import Spool
from tests.inputs.file_helpers import encode_npy, encode_parquet, read_events


@pytest.mark.parametrize(
    "content",
    [
        "x,y\n1.5,2\n-3,4\n",
        "\ufeffx,y\r\n1.5,2\r\n-3,4",
        "x,y\r1.5,2\r-3,4\r",
        "x;y\n1,5;2\n-3;4\n",
        "x\ty\n1.5\t2\n-3\t4\n",
        'x,y\n"1,5",2\n-3,4\n',
        " x , y \n 1.5 , 2 \n\n,\n  \n-3e0,+4\n\n",
        "Riders in March\n\nx,y\n1.5,2\n-3,4\n",
        "Riders,,\nx,name,y\n1.5,a,2\n-3,b,4\n",
        ",x,y\n0,1.5,2\n1,-3,4\n",
        "x,y,\n1.5,2,\n-3,4,\n",
        "1.5,2\n-3,4\n",
        "0,1\n1.5,2\n-3,4\n",
        "name,2023,2024\na,1.5,2\nb,-3,4\n",
        'x,note,y\n1.5,"two\nlines, ""quoted""",2\n-3,5" nail,4\n',
        "x,day,host,y\n1.5,01.02.2024,10.0.100.200,2\n-3,02.02.2024,10.100.100.100,4\n",
        b"x,city,y\n1.5,Z\xfcrich,2\n-3,Oslo,4\n",
        '{"point": [1.5, 2]}\n\n{"point": [-3, 4]}',
        '{"text": "a", "embedding": [1.5, 2], "n": 1}\n{"embedding": [-3, 4]}',
        '{"at": {"x": 1.5, "y": 2}}\n{"at": {"x": -3, "y": 4}}',
        '{"x": "1.5", "y": 2}\n{"x": -3, "y": "4"}',
        "x,y\n1.5,$2\n\u22123,$4\n",
        "x,y\n1.5,2 mm\n(3),\uff14 mm\n",
        "x,y\nkm,kg\n1.5,2\n3-,4\n",
        "Riders, March\nx,y\n1.5,2\n-3,4\n",
        "Report,,\nYear,2024,\n,,\nn,x,y\na,1.5,2\nb,-3,4\n",
        ",,x,,y,,\n,,1.5,,2,,\n,,-3,,4,,\n",
        "x,y\n1.5,2,\n-3,4,\n\x1a",
        "x,y,\n1.5,2\n-3,4\n",
        "  1.5e0   2\n -3     4\n",
        "x,y\nCHF 1.5,2 km/h\nCHF (3),4 km/h\n",
        pytest.param("x\ty\r\n1.5\t2\r\n-3\t4\r\n".encode("utf-16"), id="UTF-16"),
        pytest.param("x;y\n1,5\xa0€;2°\n-3\xa0€;4°\n".encode("cp1252"), id="Windows-1252"),
        'n,v\n7,"[1.5, 2]"\n8,"{-3,4}"\n9,\n9,NaN\n',
        'v\n"[ 1.5\n  2. ]"\n[-3 4]\nNA\n',
        '"[1.5,2]",a\n"[-3,4]",b\n',
        'x,tags,y\n1.5,"[1, 2]",2\n-3,"[1, 2, 3]",4\n',
        '{"v": "[1.5,2]"}\n{"v": "[-3,4]"}',
        pytest.param(encode_parquet(v=["[1.5,2]", "[-3,4]", None]), id="lists as text"),
        "Postal Code,Order No,x,y,Date,created_at\n02134,7,1.5,2,45000,1700000000\n90210,3,-3,4,45001.5,1700000009\n",
        pytest.param(encode_parquet(zip=[10115, 80331], x=[1.5, -3], y=[2, 4]), id="postcodes"),
        "order_id,x,y\n1,1.5,2\n2,-3,4\n",
        pytest.param(gzip.compress(b"x,y\n1.5,2\n-3,4\n"), id="gzip"),
        pytest.param(encode_parquet(x=[1.5, -3], zip=["1", "2"], y=[2, 4]), id="parquet"),
        pytest.param(encode_parquet(at=[{"x": 1.5, "y": 2, "s": ""}, {"x": -3, "y": 4}]), id="structs"),
        pytest.param(gzip.compress(encode_parquet(v=[[1.5, 2], [-3, 4]], n=[1, 2])), id="vectors"),
        pytest.param(encode_npy(np.array([[1.5, 2], [-3, 4]], ">f4")), id="npy"),
        pytest.param(encode_npy(np.array([[1.5, -3], [2, 4]]).T), id="npy by column"),
        '{"x": 1.5, "y": 2, "name": "a", "ok": true}\r\n{"y": 4, "x": -3}\r\n',
    ],
)
def test_format_variants_give_the_same_points(content):
    assert read_events(content)[0] == [(1, None, 1.5, 2), (1, None, -3, 4)]


@pytest.mark.parametrize(
    "content",
    [
        "OP,Id,x,old_x\ninsert,17,1,\n,007,2,\nUpdate,17.0,3,1\n",
        '{"Id":17,"x":1}\n{"Id":"007","x":2}\n{"OP":"update","Id":"17","x":3,"old":{"x":1}}\n',
    ],
)
def test_operations_and_ids_are_normalized(content):
    assert read_events(content)[0] == [(1, "17", 1), (1, "007", 2), (-1, "17", 1), (1, "17", 3)]


def test_large_and_padded_ids_stay_distinct():
    for ids in (["9007199254740993", "9007199254740992"], ["07", "7", "0x7"]):
        assert [item[1] for item in read_events("id,x\n" + "".join(f"{id_},1\n" for id_ in ids))[0]] == ids


def test_measurements_with_id_like_words_are_coordinates():
    names = "x,humid,uv index,lines_of_code,has_phone,response_time,days_to_date,number"
    items, notes = read_events(names + "\n" + "".join(f"{i},1,2,300,1,20000,5,{i}\n" for i in range(20)))
    assert len(items[0][2:]) == 8 and not notes


def test_row_counter_is_excluded():
    items, notes = read_events("obs,a,b\n" + "".join(f"{i + 1},5,6\n" for i in range(20)))
    assert items == [(1, None, 5, 6)] * 20 and notes == ["Left out (numbers the rows): obs"]


def test_header_is_found_below_title_or_above_units():
    for content in ("Sales, 2nd week\nGröße,y\n1,2\n", "Größe,y\ndegrees_east,(m)\n1,2\n3,4\n"):
        assert read_events(content.encode("latin-1"), ["größe"])[0][0] == (1, None, 1)


def test_totals_are_found_across_blocks_and_utf_16_is_read_completely(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 101)
    content = "x,y\n" + "".join(f"{i},1\n" for i in range(500))
    assert len(read_events(content.encode("utf-16"))[0]) == 500
    with pytest.raises(UserError, match=r"line 502: .*totals"):
        read_events(f"{content}{sum(range(500))},500\n")


def test_last_row_without_line_break():
    assert read_events("x,y\n1,2")[0] == [(1, None, 1, 2)]


def test_columns_are_selected_or_reported_as_excluded():
    content = "name,x,y,z\na,1,2,3\n"
    assert read_events(content)[1] == ["Left out (not numbers): name"]
    assert read_events(content, ["Z", "x"])[0] == [(1, None, 3, 1)]
    with pytest.raises(UserError, match="no column 'w'; it has name, x, y, z"):
        read_events(content, ["w"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x,y\n1,2\n3,-inf\n", "line 3: coordinate 'y' is infinite"),
        ("op,id,x\n,1,2\ndelete,1\n", "line 3: the row does not say which point"),
        pytest.param(gzip.compress(b"x\n1\n" * 9)[:-9], "cannot be read", id="truncated gzip"),
        pytest.param(encode_parquet(x=[1])[:-9], "cannot be read", id="truncated parquet"),
        pytest.param(encode_npy(np.ones((9, 2)))[:-9], "ends before", id="truncated npy"),
        pytest.param(encode_npy(np.ones(2)).replace(b"'shape", b"#shape"), "cannot be read", id="bad npy"),
        pytest.param(encode_npy(np.array([None])), "holds object", id="objects"),
        pytest.param(encode_parquet(a=[[1]], b=[[2]]), "several columns of lists", id="two vectors"),
        ("x,y\n1,2\n3,4\n5,six\n", "line 4: 'six' in column 'y'"),
        ("x,y\n1,2\n3,4\n5,6,7\n8,9\n", "line 4: 3 values, where other rows have 2"),
        ("x,y\n1,2 m\n1,2 m\n3,4 km\n", "line 4: '4 km' .* another unit"),
        ('x,y\n1,"2,000"\n', "line 2: '2,000' .* decimals or thousands"),
        ('x,n\n1,"a\nb"\n2,"c\n3,d\n', "line 4: a quote is never closed"),
        ("n,x\na,1\nb,2\nTotal,3\n", "line 4: this looks like a row of totals"),
        ("op,x\ninsert,1\nremove,1\n", "line 3: unknown op 'remove'"),
        ("action,x\ninsert,1\ndelete,1\n", "rename it to op"),
        ("id,x\n1,2,3\n4,5,6\n7,8,9\n", "line 2: numbers start here"),
        ("0,1\n5,6\n", "line 1: this could be a header or a point"),
        ("x,x\n1,2\n", "2 columns named 'x'"),
        ("a,b\nc,d\n", "no column of numbers"),
        ("x,y\n", "no rows"),
        (" \n", "empty"),
        pytest.param("x,y\n1,2\n".encode("utf-32"), "not UTF-8", id="UTF-32"),
        pytest.param("x,y\n1,2\n".encode("utf-16")[:-1], "cannot be read", id="truncated UTF-16"),
        pytest.param(bz2.compress(b"x\n1\n"), "not with gzip", id="bzip2"),
        pytest.param(b"PK\x03\x04", "Excel workbook", id="xlsx"),
        ("x,y\n1,2\nx,y\n3,4\n", "line 3: the header is repeated"),
        ("x,y\n1,2\n3,4\nSource: a survey\n", "line 4: .* is a note"),
        ("x,y\n1,5%\n1,6%\n1,0.07\n", "line 4: .* another unit"),
        ("n,x,y\n" + "a,2,3\n" * 9 + "Summe,18,3\nnote,,\n", "line 11: .* totals"),
        ("x,y\n18,27\n" + "2,3\n" * 9, "line 2: .* totals"),
        ("n,x\na,1\nb,3\nAverage,2\n", "line 4: .* totals"),
        ("v\n" + "[1 2]\n" * 4 + "[1 2 3]\n", "line 6: wrong dimension"),
        ("v\n[1 ... 2]\n", r"line 2: .*NumPy shortened.*\.tolist\(\)"),
        ("v\nnear (1 2)\n", r"no column of numbers.*starts with near"),
        ('{"x": {"0": 1, "1": 2}, "y": {"0": 3, "1": 4}}', "one JSON document"),
        ("[1, 2]\n[3, 4]\n", "one JSON object on each line"),
        ('{"point": [1, 2]}\n\n{"point": [1, 2\n', "line 3: not valid JSON"),
        ('{"point": [1, 2]}\n{"point": [1]}\n', "line 2: wrong dimension"),
        (b'{"h\xf6he": 1}', "name is not UTF-8"),
        ('[{"x": 1}]', "one JSON object on each line"),
    ],
)
def test_errors_name_cause_and_location(content, message):
    with pytest.raises(UserError, match=message):
        read_events(content)


@pytest.mark.parametrize("row", ['{i},"a\nb"\n', "{i},a\n\n", '{{"x": {i}}}\n\n'])
def test_blocks_preserve_rows_and_line_numbers(monkeypatch, row):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 101)
    content = ("\n" if "x" in row else "x,note\n") + "".join(row.format(i=i) for i in range(500))
    assert [item[2] for item in read_events(content)[0]] == list(range(500))
    with pytest.raises(UserError, match=r"line 804: .*lattice"):
        read_events(content, delta=400)


@pytest.mark.parametrize(
    "points",
    [{}, {"delta": 200}, *({"dtype": name} for name in ("float32", "float16", "int8", "uint64", "int64"))],
)
def test_file_validation_matches_sketch_validation(points):
    sketch = Sketch(dim=1, **points)
    boundaries = [
        0,
        0.5,
        127,
        128,
        200,
        201,
        65504,
        65505,
        2.0**63,
        2.0**64,
        3.5e38,
        1e100,
        1.1e100,
        np.inf,
    ]
    for value in boundaries + [-boundary for boundary in boundaries]:
        try:
            is_rejected = not read_events(f"x\n1\n{value!r}\n", **points)
        except UserError:
            is_rejected = True
        assert is_rejected == bool(sketch.problems(np.array([[value]], float))), value


@pytest.mark.parametrize(
    ("content", "decimal"),
    [
        ('x,y\n"1,234",0.5\n', None),
        ("x;y\n1.234;0,5\n", None),
        ("x;y\n1\u00a0234;0,5\n", None),
        ("x;y\n1.234;5e-1\n", ","),
    ],
)
def test_thousands_separators(content, decimal):
    assert read_events(content, decimal=decimal)[0] == [(1, None, 1234, 0.5)]


@pytest.mark.parametrize(
    "content",
    [
        "x,y\n1,2\n3,\n,\nNaN,#DIV/0!\n",
        '{"x":1,"y":2}\n{"x":3}\n{"x":NaN,"y":null}\n',
        pytest.param(encode_parquet(x=[1, 3, np.nan], y=[2, None, None]), id="parquet"),
    ],
)
def test_missing_values_are_counted(content):
    assert read_events(content) == (
        [(1, None, 1, 2)],
        ["Skipped 2 rows with missing values, in y (2), x (1)"],
    )
    items, notes = read_events(content, fill=(7, 8))
    assert [item[2:] for item in items] == [(1, 2), (3, 8), (7, 8)] and "Filled 2 rows" in notes[0]


def test_update_with_missing_value_keeps_its_complete_half():
    content = "op,id,x,y,old_x,old_y\n,1,1,,,\nupdate,1,1,2,1,\nupdate,1,,2,1,2\n"
    assert read_events(content)[0] == [(1, "1", 1, 2), (-1, "1", 1, 2)]
    assert read_events(content, mode="table")[0] == [(-1, "1"), (1, "1", 1, 2), (-1, "1")]


def test_binary_files_in_many_batches(monkeypatch):
    monkeypatch.setattr(arrays, "BATCH_VALUES", 20)
    monkeypatch.setattr(arrow_tables, "BATCH_VALUES", 20)
    X = np.arange(300).reshape(100, 3)
    for content in (encode_npy(X), encode_npy(np.asfortranarray(X)), encode_parquet(v=X.tolist())):
        assert [list(item[2:]) for item in read_events(content)[0]] == X.tolist()
        with pytest.raises(UserError, match=r"row 68: .*lattice"):
            read_events(content, delta=200)


@pytest.mark.parametrize(
    ("content", "last_point"),
    [
        ("op,id\ndelete,1\n", None),
        ('{"op":"delete","id":1}\n', None),
        pytest.param('{"op":"delete","id":1}\n' * 1001 + '{"id":1,"x":3,"y":4}\n', [3, 4], id="late point"),
    ],
)
def test_file_that_starts_with_deletions_by_id(content, last_point):
    config = Config("f", PointSettings(columns=("x", "y")), mode="table")
    with open_source(io.BytesIO(content.encode()), "f", ReadOptions.from_config(config)) as source:
        (events,) = build_event_batches(source, source.batches, config, MissingValueCounts())
    assert (events.operations[0], events.ids[0].as_py(), events.has_point[0]) == (Operation.DELETE, 1, False)
    assert (events.points[-1].tolist() if events.has_point[-1] else None) == last_point


def test_spool_restores_every_column_and_discards_beyond_its_limit():
    points, labels = np.array([[1.5, np.nan], [3, 4]], np.float32), pa.array(["a", None])
    events = EventBatch(
        points, np.array([1, 2], np.int8), labels, old_points=points, has_point=np.array([True, False])
    )
    batches = [RowBatch(SourceLocation("f"), lines, events) for lines in (range(1, 3), np.array([5, 9]))]
    with closing(Spool()) as spool, closing(Spool(max_bytes=100)) as small_spool:
        assert len(list(small_spool.record_batches(spool.record_batches(batches)))) == 2
        assert spool.is_complete and not small_spool.is_complete
        first, second = spool.replay_batches()
    assert [*first.lines, *second.lines] == [1, 2, 5, 9] and second.events.ids.equals(labels)
    for name in ("points", "operations", "old_points", "has_point"):
        np.testing.assert_array_equal(getattr(second.events, name), getattr(events, name), strict=True)
