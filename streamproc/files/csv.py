"""The reader of CSV files with any common delimiter.

Arrow parses a block in parallel. Only a block with multi-line values or an error is parsed row by row.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.csv

from streamproc.batches import Operation
from streamproc.files.blocks import TextBlock
from streamproc.files.conversion import Column, ColumnConverter
from streamproc.files.csv_layout import CsvLayout, detect_layout
from streamproc.files.csv_rows import CsvRow, split_rows
from streamproc.files.parsing import is_number
from streamproc.files.source import FileSource, ReadOptions, RowBatch, SourceLocation
from streamproc.files.totals import reject_labeled_totals, reject_sum_rows


def read_csv(
    location: SourceLocation, first_block: TextBlock, other_blocks: Iterator[TextBlock], options: ReadOptions
) -> FileSource:
    """Detect the layout from `first_block`, and return a source that parses all blocks lazily."""
    layout, notes = detect_layout(location, first_block, options)
    blocks = chain([first_block.skip_through(layout.last_header_line)], other_blocks)
    batches = chain.from_iterable(_parse_block(location, block, layout) for block in blocks)
    schema = layout.selection.build_schema()
    if not layout.has_header:
        schema = replace(schema, columns=None)
    return FileSource(location.file, schema, notes, reject_sum_rows(batches))


def _parse_block(location: SourceLocation, block: TextBlock, layout: CsvLayout) -> Iterator[RowBatch]:
    selection = layout.selection
    # Without ids, only its position links a label to its row, so a row of empty cells must be kept.
    keeps_empty_rows = selection.keeps_invalid_rows and selection.id is None
    reject_labeled_totals(location, block, layout.delimiter)
    table = _parse_regular_block(block, layout)
    # A blank row would be null in every column, so a complete numeric column saves the search for one.
    if table is None or not pa.types.is_floating(table.column(0).type) or table.column(0).null_count:
        nonblank = block.drop_blank_lines("" if keeps_empty_rows else layout.delimiter)
        if nonblank is not block:
            block, table = nonblank, _parse_regular_block(nonblank, layout)
    if table is None:
        return _parse_row_by_row(location, block, layout, keeps_empty_rows)
    columns = dict(zip(map(int, table.column_names), table.columns, strict=True))
    return ColumnConverter(location, selection, layout.number_formats, columns, block.lines).convert_batches()


def _parse_regular_block(block: TextBlock, layout: CsvLayout) -> pa.Table | None:
    """Return the selected columns, or None unless each line of `block` is one row of the right width."""
    for number_type in (pa.float64(), pa.string()):
        with suppress(pa.ArrowInvalid):
            table = _read_arrow_table(block, layout, number_type)
            return table if _has_one_row_per_line(block, table) else None
    return None


def _read_arrow_table(block: TextBlock, layout: CsvLayout, number_type: pa.DataType) -> pa.Table:
    """Parse `block` with explicit column types, so that a value's result does not depend on its block."""
    selection = layout.selection
    text_indices = selection.label_indices
    if selection.vector:
        text_indices += selection.new.coordinates + selection.old.coordinates
    types = {str(index): number_type for index in selection.numeric_indices}
    types |= {str(index): pa.string() for index in text_indices}
    has_decimal_comma = any(each.decimal == "," for each in layout.number_formats.values())
    return pyarrow.csv.read_csv(
        pa.BufferReader(block.data),
        pyarrow.csv.ReadOptions(column_names=[str(index) for index in range(selection.file_column_count)]),
        pyarrow.csv.ParseOptions(delimiter=layout.delimiter, newlines_in_values=b'"' in block.data),
        pyarrow.csv.ConvertOptions(
            column_types=types,
            include_columns=list(types),
            decimal_point="," if has_decimal_comma else ".",
            null_values=["", "NA", "N/A", "n/a", "null", "NULL", "?"],
        ),
    )


def _has_one_row_per_line(block: TextBlock, table: pa.Table) -> bool:
    # A quote that is left open on the last line does not change the row count.
    last_line_quotes = block.data.count(b'"', block.data.rfind(b"\n", 0, -1) + 1)
    return len(table) == block.line_count and last_line_quotes % 2 == 0


def _parse_row_by_row(
    location: SourceLocation, block: TextBlock, layout: CsvLayout, keeps_empty_rows: bool
) -> Iterator[RowBatch]:
    width = layout.selection.file_column_count
    columns: dict[int, list[object]] = {index: [] for index in layout.selection.used_indices}
    lines = []
    for row in split_rows(location, block, layout.delimiter, width, keeps_empty_rows):
        cells = row.cells if len(row.cells) == width else _pad_deletion(location, row, layout)
        lines.append(row.first_line)
        for index, column in columns.items():
            column.append(cells[index])
    arrays = {index: _convert_to_arrow(column) for index, column in columns.items()}
    converter = ColumnConverter(location, layout.selection, layout.number_formats, arrays, np.array(lines))
    return converter.convert_batches()


def _convert_to_arrow(cells: list[object]) -> Column:
    try:
        return pa.chunked_array([[cell or None for cell in cells]], pa.string())
    except UnicodeError:
        return cells  # the converter reports the line


def _pad_deletion(location: SourceLocation, row: CsvRow, layout: CsvLayout) -> list[str]:
    """Pad a deletion that ends after its id. Raise `UserError` for any other row of the wrong width."""
    selection, cells = layout.selection, row.cells
    width, op = selection.file_column_count, selection.op
    operation_name = cells[op].strip().lower() if op is not None and op < len(cells) < width else ""
    if selection.operation_format.operations.get(operation_name) == Operation.DELETE:
        return cells + [""] * (width - len(cells))
    if len(cells) == 1 and not is_number(cells[0]):
        raise location.create_error(
            row.first_line, f"{cells[0].strip()[:40]!r} is a note, not a row; remove the line"
        )
    raise location.create_error(
        row.first_line,
        f"{len(cells)} values, where other rows have {width}; correct or remove the line, "
        f"and put values that contain {layout.delimiter!r} in quotes",
    )
