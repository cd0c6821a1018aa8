"""Which rows are a header, and which columns are coordinates."""

import json
import shlex
import struct

import numpy as np
import pyarrow as pa
import pytest

from streamproc.column_names import format_columns_option, parse_column_list
from streamproc.errors import UserError
from streamproc.files import blocks
from tests.inputs.file_helpers import encode_parquet, read_events, read_points

POINTS = [[1.5, 2], [-3, 4], [7, 0.25], [8, -9]]


def format_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def format_rows(header, template):
    return f"{header}\n" + "".join(template.format(x=x, y=y) + "\n" for x, y in POINTS)


def encode_wkb(x, y):
    return struct.pack("<BIdd", 1, 1, x, y)


@pytest.mark.parametrize("block_bytes", [64, 1 << 20])
@pytest.mark.parametrize("delimiter", ["\t", "|", " "])
@pytest.mark.parametrize(
    "words",
    [
        ['"Open', "plain", '9"', "plain"],
        ["plain", '"Open', "plain", "plain"],
        ["a", "b", "c", '"'],
        ['"', '"', "c", "d"],
    ],
)
def test_unmatched_quote_is_literal_in_unquoted_formats(monkeypatch, block_bytes, delimiter, words):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", block_bytes)
    rows = [["x", "note", "y"], *([str(x), word, str(y)] for word, (x, y) in zip(words, POINTS, strict=True))]
    assert read_points("".join(delimiter.join(row) + "\n" for row in rows + rows[1:] * 5)) == POINTS * 6


@pytest.mark.parametrize(
    "content",
    [
        'x,note,y\n1,a,2\n3,"Open,4\n5,b,6\n7,9",8\n',
        'x;y;note\n1;2;a\n3;4;"Open\n5;6;9"\n',
        "note,x,y\na,1,2\n" + '"Open,3,4\n' + "b,5,6\n" * 2000 + '9",7,8\n',
    ],
    ids=["middle column", "last column", "many rows"],
)
def test_quote_that_encloses_rows_is_rejected(content):
    with pytest.raises(UserError, match="line 3: a quote"):
        read_points(content)


@pytest.mark.parametrize("delimiter", [",", "\t"])
@pytest.mark.parametrize(
    "template", ['"1 High St\nLeeds",{x},{y}', '{x},"1 High St\n\nFlat 2",{y}', '{x},{y},"a 1\nb 2"']
)
def test_multiline_values_are_one_row(delimiter, template):
    header = ",".join({"{x}": "x", "{y}": "y"}.get(cell, "address") for cell in template.split(","))
    assert read_points(format_rows(header, template).replace(",", delimiter)) == POINTS


@pytest.mark.parametrize(
    "content",
    [
        format_rows("region,1995,2015", "north,{x},{y}"),
        format_rows("2024,2019", "{x},{y}"),
        ",17,5\n" + "".join(f"{index},{x},{y}\n" for index, (x, y) in enumerate(POINTS)),
        format_rows("4 2", "word {x} {y}"),
        format_rows("4 2", "word {x} {y} "),
        format_rows("4 2", "{x} {y}"),
    ],
)
def test_numeric_first_line_is_not_a_point(content):
    assert read_points(content) == POINTS


@pytest.mark.parametrize("header", ["400,450,500", "1990,1995,2011"])
def test_wavelength_and_year_headers_name_columns(header):
    content = f"{header}\n3,1,2\n5,9,4\n2,2,7\n"
    assert read_points(content, header.split(",")[::2]) == [[3, 2], [5, 4], [2, 7]]


@pytest.mark.parametrize(
    "content", ["1931,2004\n1950,2011\n1922,1980\n", "1,2,3\n4,5,6\n9,1,7\n", "90,70\n0,1\n1,0\n1,1\n"]
)
def test_ordinary_first_row_is_a_point(content):
    assert len(read_points(content)) == content.count("\n")


def test_ambiguous_first_row_requires_header_option():
    content = "site,8812,3071\na,0.5,1.5\nb,0.7,1.1\nc,0.2,1.2\n"
    with pytest.raises(UserError, match=r"line 1: .*--header or --no-header"):
        read_points(content)
    assert (len(read_points(content, header=True)), len(read_points(content, header=False))) == (3, 4)


@pytest.mark.parametrize(
    ("name", "first_value"),
    [
        ("Complaint Key", 7100200),
        ("supplier_number", 12),
        ("Permit No.", 31),
        ("district_code", 4),
        ("OBJECTID", 70),
        ("geonameid", 2950159),
        ("id2", 5),
        ("STATEFP", 6),
        ("_commit_version", 3),
        ("__source_ts_ms", 12),
        ("departure", 44100.25),
        ("end_time", 45000.5),
        ("observed", 20230104),
        ("month", 202301),
        ("area", "0{}101"),
    ],
)
def test_ids_codes_and_dates_are_excluded(name, first_value):
    values = [
        first_value.format(i) if isinstance(first_value, str) else first_value + 2 * i for i in (0, 3, 1, 2)
    ]
    rows = "".join(f"{x},{value},{y}\n" for value, (x, y) in zip(values, POINTS, strict=True))
    items, notes = read_events(f"x,{name},y\n{rows}")
    assert [list(item[2:]) for item in items] == POINTS and notes[0].endswith(name)
    assert len(read_points(f"x,{name},y\n{rows}", ["x", name, "y"])[0]) == 3


@pytest.mark.parametrize(
    "name", ["salary", "number of rooms", "atomic_number", "passenger_num", "northing", "_c0"]
)
def test_measurements_in_the_range_of_dates_are_kept(name):
    assert read_points(f"a,{name}\n1,44100\n2,45200\n") == [[1, 44100], [2, 45200]]


def test_row_counter_is_excluded_in_any_position():
    assert read_points("a,seq,b\n" + "".join(f"5,{501 + i},6\n" for i in range(12))) == [[5, 6]] * 12


@pytest.mark.parametrize(("first_value", "kind"), [(1_700_000_000, "Unix time"), (40_310_007, "an id")])
def test_ambiguous_column_is_rejected_with_both_choices(first_value, kind):
    content = "seen,a,b c\n" + "".join(f"{first_value + 977 * i},1,2\n" for i in range(12))
    with pytest.raises(UserError, match=f"could be {kind}.*--columns 'a,b c' .*--columns 'seen,a,b c'"):
        read_points(content)
    assert read_points(content, ["a", "b c"]) == [[1, 2]] * 12


@pytest.mark.parametrize(
    "content",
    [
        format_rows("shape,height", "POINT ({x} {y}),3"),
        format_rows("shape", "POINT ({x} {y})"),
        format_rows("shape,height", "SRID=4326;Point({x} {y}),3"),
        format_rows("shape,height", "POINT Z ({x} {y} 310),3"),
        format_rows("shape,height", '"{{""type"": ""Point"", ""coordinates"": [{x}, {y}]}}",3'),
        "shape,height\n" + "".join(f"{encode_wkb(*point).hex().upper()},3\n" for point in POINTS),
        encode_parquet(height=[3] * 4, geometry=[encode_wkb(*point) for point in POINTS]),
        encode_parquet(height=[3] * 4, at=[{"type": "Point", "coordinates": point} for point in POINTS]),
        format_json_lines({"height": 3, "shape": f"POINT ({x} {y})"} for x, y in POINTS),
        format_json_lines(
            {"bbox": None, "geometry": {"type": "Point", "coordinates": point + [310] * (index % 2)}}
            for index, point in enumerate(POINTS)
        ),
    ],
    ids=range(10),
)
def test_point_geometries_are_read(content):
    assert read_points(content) == POINTS


def test_projected_geometries_keep_their_altitude():
    assert read_points("shape\nPOINT Z (500100 4100200 30)\nPOINT EMPTY\n") == [[500100, 4100200, 30]]


def test_other_geometries_are_excluded_or_rejected():
    polygon = '"POLYGON ((0 0, 1 0, 1 1, 0 0))"'
    content = format_rows("shape,a,b", polygon + ",{x},{y}")
    assert read_points(content) == POINTS
    with pytest.raises(UserError, match="not points; replace each by its centroid"):
        read_points(content, ["shape"])
    with pytest.raises(UserError, match=r"line 6: .*not a point geometry"):
        read_points(format_rows("shape,a", "POINT ({x} {y}),1") + f"{polygon},1\n")
    with pytest.raises(UserError, match=r"several columns .*\(start, end\)"):
        read_points(format_rows("start,end", "POINT ({x} {y}),POINT (0 0)"))


@pytest.mark.parametrize(
    "row",
    ["12.5S,40.25W", "12.5° S,40.25° W", "S 12.5,W40.25", '''"12°30'0""S","40°15'00"" W"''', "-12 30,-40:15"],
)
def test_hemispheres_and_sexagesimal_degrees(row):
    assert read_points(f"lat,lon\n{row}\n1.5N,2E\n") == [[-12.5, -40.25], [1.5, 2]]


def test_hemispheres_apply_only_to_their_axis():
    assert read_points("x,power\n1,60W\n2,40W\n") == [[1], [2]]
    with pytest.raises(UserError, match=r"line 2: .*hemisphere W"):
        read_points("lat,lon\n40W,12S\n")


SPARSE_VECTORS = [
    {"type": 0, "size": 3, "indices": [0, 2], "values": [1.5, 2.0]},
    {"type": 1, "size": None, "indices": None, "values": [4.0, 5.0, 6.0]},
    {"type": 0, "size": 3, "indices": [], "values": []},
    None,
    {"type": 0, "size": 3, "indices": [1], "values": [7.0]},
]


@pytest.mark.parametrize("columns", [None, ["v"], ["v.values"]])
@pytest.mark.parametrize(
    "content",
    [encode_parquet(v=SPARSE_VECTORS), format_json_lines({"v": v} for v in SPARSE_VECTORS)],
    ids=range(2),
)
def test_sparse_vectors_are_expanded(content, columns):
    assert read_points(content, columns) == [[1.5, 0, 2], [4, 5, 6], [0, 0, 0], [0, 7, 0]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"n": 1, "v": {"indices": [0, 9], "values": [1.0, 2.0]}}\n', "sparse vectors without a `size`"),
        ('{"v": {"size": 3, "indices": [3], "values": [1.0]}}\n', "line 1: .*index 3, outside 0 to 2"),
        ('{"v": {"size": 3, "indices": [1], "values": [1.0, 2.0]}}\n', "line 1: .*different numbers"),
        ('n,v\n1,"(6,[0,3],[1.0,2.0])"\n', "sparse vectors as text"),
        ('n,v\n1,"{1:1.5,3:2}/5"\n', "sparse vectors as text"),
        ("1 3:0.5 7:1\n0 2:1\n", "LIBSVM"),
        ('{"n": 1, "v": [[0.5, 1.5]]}\n', "nested arrays"),
        ('n,v\n1,"[[0.5, 1.5]]"\n', "nested arrays"),
        pytest.param(encode_parquet(n=[1], v=[[[0.5, 1.5]]]), "nested arrays", id="nested Parquet"),
        ('{"a": 1.5, "b": 2, "scores": [3, 9]}\n', "--columns scores or --columns a,b"),
    ],
)
def test_unusable_or_ambiguous_lists_are_rejected(content, message):
    with pytest.raises(UserError, match=message):
        read_points(content)


@pytest.mark.parametrize("encode", [format_json_lines, lambda rows: encode_parquet(row=pa.array(rows))])
@pytest.mark.parametrize(("name", "lengths"), [("category_ids", [2] * 4), ("visits", [1, 2, 3, 4])])
def test_lists_of_ids_or_of_varying_length_are_excluded(encode, name, lengths):
    rows = [{name: [800] * length, "a": x, "b": y} for length, (x, y) in zip(lengths, POINTS, strict=True)]
    assert read_points(encode(rows)) == POINTS


@pytest.mark.parametrize(
    "cell", ["array([{x}, {y}], dtype=float32)", "tensor([{x}, {y}])", "[np.float64({x}), np.float64({y})]"]
)
def test_array_representations_are_lists(cell):
    assert read_points(format_rows("length,v", f'5,"{cell}"')) == POINTS


@pytest.mark.parametrize(
    "option", ["2,3", '\'"mass, kg","height, cm"\'', "'mass, kg','height, cm'", "'MASS,kg',3"]
)
def test_columns_by_number_or_by_name_with_commas(option):
    content = format_rows('age,"mass, kg","height, cm"', "30,{x},{y}")
    assert read_points(content, parse_column_list(*shlex.split(option))) == POINTS


def test_columns_hint_survives_the_shell():
    names = ("a b", "c,d", "$(e)", "f'\"")
    _, value = shlex.split(format_columns_option(names))
    assert parse_column_list(value) == names


@pytest.mark.parametrize(("suffix", "dtype"), [(".fvecs", "<f4"), (".ivecs", "<i4"), (".bvecs", "u1")])
def test_vecs_formats(suffix, dtype):
    X = np.arange(12).reshape(4, 3)
    content = b"".join(struct.pack("<i", 3) + row.astype(dtype).tobytes() for row in X)
    assert read_points(content, name=f"base{suffix}") == X.tolist()
    with pytest.raises(UserError, match=r"row 4: .*ends inside"):
        read_points(content[:-1], name=f"base{suffix}")
    with pytest.raises(UserError, match=r"not UTF-8.*\.fvecs"):
        read_points(content)


def test_deletion_flag_inside_payload_or_after_the_sample():
    assert read_events('{"payload": {"x": 1, "__deleted": "true"}}\n')[0] == [(-1, None, 1)]
    with pytest.raises(UserError, match="line 1002: `__deleted`"):
        read_points('{"x": 1}\n' * 1001 + '{"x": 1, "__deleted": true}\n')
