"""The work and memory that reading takes, counted in operations and bytes rather than in seconds."""

import io
import sys

import pyarrow as pa
import pytest

from sketches.limits import MAX_DIM
from streamproc.errors import UserError
from streamproc.files import arrow_tables, blocks, parquet
from streamproc.files.columns import MAX_COLUMNS
from streamproc.files.conversion import MAX_LABEL_BYTES
from streamproc.files.format_detection import open_source
from streamproc.files.source import MAX_BATCH_VALUES, ReadOptions
from tests.inputs.file_helpers import encode_parquet, read_points

# Buffers that were allocated from a pool may outlive a test, so the pool must too.
MEMORY_POOL = pa.proxy_memory_pool(pa.default_memory_pool())


def count_steps(function):
    """Return the number of Python lines and loop iterations that `function` executes."""
    step_count = 0

    def record_step(*_):
        nonlocal step_count
        step_count += 1
        return record_step

    previous_tracer = sys.gettrace()
    sys.settrace(record_step)
    try:
        function()
    finally:
        sys.settrace(previous_tracer)
    return step_count


def format_wide_csv(width):
    return ",".join(f"col{index}" for index in range(width)) + "\n" + (",".join(["1.5"] * width) + "\n") * 3


def repeat_text(text, row_count):
    return pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int32()), row_count), [text])


@pytest.mark.parametrize("has_explicit_columns", [False, True])
def test_work_is_linear_in_the_number_of_columns(has_explicit_columns):
    def count_reading_steps(width):
        columns = [f"COL{index}" for index in range(width)] if has_explicit_columns else None
        return count_steps(lambda: read_points(format_wide_csv(width), columns))

    count_reading_steps(2)  # completes the lazy imports
    assert count_reading_steps(800) < 4.2 * count_reading_steps(200)


@pytest.mark.parametrize(("width", "limit"), [(MAX_DIM + 1, MAX_DIM), (MAX_COLUMNS + 1, MAX_COLUMNS)])
def test_too_many_columns_are_rejected(width, limit):
    with pytest.raises(UserError, match=f"{width:,} .* {limit:,}"):
        read_points(format_wide_csv(width))


@pytest.mark.parametrize(
    "template", ["{0}x,y\n{0}1,2\n{0}3,4\n{0}", '{0}{{"x":1,"y":2}}\n{0}{{"x":3,"y":4}}\n{0}']
)
@pytest.mark.parametrize("blank_line", ["\n", " \t\r\n"])
def test_blank_lines_cost_no_python_steps(monkeypatch, template, blank_line):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1 << 16)
    content = template.format(blank_line * 100_000)
    assert read_points(content) == [[1, 2], [3, 4]]
    assert count_steps(lambda: read_points(content)) < 20_000
    with pytest.raises(UserError, match=f"line {content.count('\n') + 1}: "):
        read_points(content + "oops\n")


def test_long_id_is_rejected_before_it_is_expanded():
    content = encode_parquet(
        {"store_schema": False, "compression": "zstd"}, id=repeat_text("a" * 10**6, 3000), x=[1.5] * 3000
    )
    default_pool = pa.default_memory_pool()
    pa.set_memory_pool(MEMORY_POOL)
    try:
        with pytest.raises(UserError, match=f"row 1: 'id' is longer than {MAX_LABEL_BYTES:,} bytes"):
            read_points(content)
    finally:
        pa.set_memory_pool(default_pool)
    assert MEMORY_POOL.max_memory() < 5 * arrow_tables.MAX_DECODED_BYTES


@pytest.mark.parametrize(
    "write_options",
    [{"row_group_size": 700}, {"use_dictionary": False, "column_encoding": {"id": "DELTA_BYTE_ARRAY"}}],
    ids=["dictionary", "delta"],
)
def test_repeated_ids_are_expanded_in_bounded_batches(monkeypatch, write_options):
    for module in (arrow_tables, parquet):
        monkeypatch.setattr(module, "MAX_DECODED_BYTES", 100_000)
    content = encode_parquet(write_options, id=["a" * 1000] * 2000, x=range(2000))
    with open_source(io.BytesIO(content), "f", ReadOptions()) as source:
        batches = list(source.batches)
    assert max(batch.events.ids.nbytes for batch in batches) < 110_000
    assert [row for batch in batches for row in batch.lines] == list(range(1, 2001))


def test_nested_ids_are_read_across_row_groups():
    rows = [{"key": f"k{index}", "x": index} for index in range(10)]
    with open_source(
        io.BytesIO(encode_parquet({"row_group_size": 3}, at=rows)), "f", ReadOptions(id="at.key")
    ) as source:
        assert [key for batch in source.batches for key in batch.events.ids.to_pylist()] == [
            row["key"] for row in rows
        ]


def test_short_rows_of_wide_points_are_expanded_in_bounded_batches():
    content = '{"v": {"size": 8192, "indices": [1], "values": [2.5]}}\n' * 1100
    with open_source(io.BytesIO(content.encode()), "f", ReadOptions()) as source:
        sizes = [batch.events.points.size for batch in source.batches]
    assert max(sizes) <= MAX_BATCH_VALUES and sum(sizes) == 1100 * 8192


@pytest.mark.parametrize(
    "prefix",
    [
        b"\x01\x07\0\0\0\x01\0\0\0",
        '{"type":"GeometryCollection","geometries":[',
        "GEOMETRYCOLLECTION (GEOMETRYCOLLECTION (",
    ],
    ids=["WKB", "GeoJSON", "WKT"],
)
def test_deeply_nested_geometry_is_rejected(prefix):
    with pytest.raises(UserError, match="not points"):
        read_points(encode_parquet(shape=[prefix * 100_000]))
