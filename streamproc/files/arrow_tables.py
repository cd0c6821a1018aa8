"""The reader of typed Arrow tables, which Parquet files and Delta tables both decode to."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamproc.batches import is_list, is_number, is_text
from streamproc.files import parsing
from streamproc.files.columns import ColumnSelection, select_columns
from streamproc.files.conversion import ColumnConverter
from streamproc.files.source import (
    SAMPLE_ROWS,
    EmptyInputError,
    FileSource,
    ReadOptions,
    RowBatch,
    SourceLocation,
)

BATCH_VALUES = 1 << 19
MAX_DECODED_BYTES = 32 << 20
_NUMERIC_SAMPLE_ROWS = 50  # enough to recognize ids and dates
_LIST_SAMPLE_ROWS = 20

# Takes dotted column names, or None for all, and the most rows in a table. Yields flat tables from the first row.
type TableReader = Callable[[Sequence[str] | None, int], Iterator[pa.Table]]


def create_table_source(
    location: SourceLocation, read_tables: TableReader, options: ReadOptions
) -> FileSource:
    """Select columns from the first rows of `read_tables`, and return a source that reads them lazily."""
    head = next(read_tables(None, SAMPLE_ROWS), None)
    if head is None:
        raise EmptyInputError(f"{location.file} has no rows")
    samples = list(map(_sample_column, head.columns))
    for index, name in enumerate(head.column_names):
        is_requested = name in (options.columns or options.configured_columns or ())
        if is_requested and options.dim and not samples[index] and is_list(head.column(index).type):
            samples[index] = [
                [0.0] * options.dim
            ]  # the first vectors are null, and so do not show their length
    selection, notes = select_columns(location, head.column_names, samples, options)
    names = {index: selection.names[index] for index in selection.used_indices}

    def generate_batches() -> Iterator[RowBatch]:
        first_row = 1
        for table in read_tables(list(names.values()), max(1, BATCH_VALUES // (selection.dim + 2))):
            for part in _split_by_decoded_size(table):
                columns = {index: _decode_column(part[name]) for index, name in names.items()}
                rows = range(first_row, first_row + len(part))
                yield from ColumnConverter(location, selection, {}, columns, rows).convert_batches()
                first_row = rows.stop

    schema = replace(selection.build_schema(), dtype=_get_declared_dtype(head, selection))
    return FileSource(location.file, schema, notes, generate_batches())


def flatten_structs(table: pa.Table) -> pa.Table:
    """Return `table` with the fields of its structs as columns, under dotted names."""
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def _sample_column(column: pa.ChunkedArray) -> list[object]:
    """Return values that represent the column. Text stays text here, even if it is all digits."""
    data_type = _decode_column(column[:0]).type
    if pa.types.is_null(data_type):
        return []
    if is_number(data_type) or pa.types.is_decimal(data_type):
        numbers = _decode_column(column[:_NUMERIC_SAMPLE_ROWS]).to_pylist()
        return [float(number) for number in numbers if number is not None] or [0]
    if is_list(data_type):
        while is_list(data_type):
            data_type = data_type.value_type
        return column.drop_null()[:_LIST_SAMPLE_ROWS].to_pylist() if is_number(data_type) else ["text"]
    if is_text(data_type) or pa.types.is_binary(data_type) or pa.types.is_large_binary(data_type):
        values = _decode_column(next(_split_by_decoded_size(pa.table({"text": column})))["text"]).drop_null()
        return ["text" if parsing.is_number(value) else value for value in values.to_pylist()] or ["text"]
    return ["text"]


def _split_by_decoded_size(table: pa.Table) -> Iterator[pa.Table]:
    """Yield slices of `table` whose dictionary columns expand to about `MAX_DECODED_BYTES` at most."""
    row_bytes = np.zeros(len(table), np.int64)
    for column in table.columns:
        if pa.types.is_dictionary(column.type) and not is_number(column.type.value_type):
            array = column.combine_chunks()
            row_bytes += pc.binary_length(array.dictionary).take(array.indices).fill_null(0).to_numpy()
    if row_bytes.sum() <= MAX_DECODED_BYTES:
        yield table
        return
    starts = np.unique(np.cumsum(row_bytes) // MAX_DECODED_BYTES, return_index=True)[1].tolist()
    for start, stop in pairwise([*starts, len(table)]):
        yield table[start:stop]


def _decode_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if isinstance(column.type, pa.FixedShapeTensorType):
        return column.cast(column.type.storage_type)
    return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column


def _get_declared_dtype(head: pa.Table, selection: ColumnSelection) -> str:
    """Return the coordinates' common type if it is narrower than 64 bits, and otherwise "float64"."""
    if selection.constants.keys() & selection.new.coordinates:
        return "float64"
    types = {_decode_column(head.column(index)[:0]).type for index in selection.new.coordinates}
    types = {data_type.value_type if is_list(data_type) else data_type for data_type in types}
    if len(types) != 1 or not is_number(data_type := types.pop()) or pa.types.is_null(data_type):
        return "float64"
    return np.dtype(data_type.to_pandas_dtype()).name if data_type.bit_width < 64 else "float64"
