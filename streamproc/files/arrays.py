"""The readers of binary matrices: NumPy's .npy, and the .fvecs, .ivecs and .bvecs of vector search benchmarks."""

import os
from collections.abc import Iterator
from dataclasses import replace
from tokenize import TokenError
from typing import IO

import numpy as np
import pyarrow as pa

from streamproc.batches import EventBatch
from streamproc.errors import UserError
from streamproc.files.columns import check_column_count, check_dim, select_columns
from streamproc.files.conversion import ColumnConverter
from streamproc.files.source import FileSource, ReadOptions, RowBatch, SourceLocation, SourceSchema

BATCH_VALUES = 1 << 19
VECS_DTYPES: dict[str, np.dtype] = {
    ".fvecs": np.dtype("<f4"),
    ".ivecs": np.dtype("<i4"),
    ".bvecs": np.dtype("u1"),
}


def read_npy(location: SourceLocation, stream: IO[bytes], options: ReadOptions) -> FileSource:
    """Return a source for the .npy file in the seekable `stream`.

    Rows are read and not memory-mapped, so that the file does not count towards the process's memory.
    """
    try:
        is_version_1 = np.lib.format.read_magic(stream) == (1, 0)
        read_header = (
            np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        )
        shape, is_column_major, dtype = read_header(stream)
    except (ValueError, TypeError, SyntaxError, TokenError) as error:  # the header is a Python literal
        raise UserError(f"{location.file} cannot be read as a NumPy file: {error}") from None
    if dtype.kind not in "fiub" or len(shape) not in (1, 2) or min(shape) < 1:
        raise UserError(
            f"{location.file} holds {dtype.name} in the shape {shape}; save numbers in the shape (points, coordinates)"
        )
    row_count, width = shape[0], shape[1] if len(shape) == 2 else 1
    data_offset = stream.tell()
    if stream.seek(0, os.SEEK_END) - data_offset < row_count * width * dtype.itemsize:
        raise UserError(f"{location.file} ends before its {row_count:,} rows do; copy or save it again")

    def read_values(start: int, count: int) -> np.ndarray:
        stream.seek(data_offset + start * dtype.itemsize)
        return np.frombuffer(stream.read(count * dtype.itemsize), dtype)

    def generate_matrices() -> Iterator[np.ndarray]:
        step = max(1, BATCH_VALUES // width)
        for start in range(0, row_count, step):
            count = min(step, row_count - start)
            if is_column_major:
                yield np.stack(
                    [read_values(column * row_count + start, count) for column in range(width)], axis=1
                )
            else:
                yield read_values(start * width, count * width).reshape(count, width)

    return _create_source(location, generate_matrices(), width, dtype, options)


def read_vecs(
    location: SourceLocation, stream: IO[bytes], dim: int, dtype: np.dtype, options: ReadOptions
) -> FileSource:
    """Return a source for `stream`, in which each vector is the 32-bit integer `dim`, then `dim` values of `dtype`."""
    if dim < 1:
        raise UserError(
            f"{location.file} starts with the dimension {dim}, so it is not in the format of its suffix"
        )
    check_column_count(location, dim)
    row_dtype = np.dtype([("dim", "<i4"), ("values", dtype, (dim,))])

    def generate_matrices() -> Iterator[np.ndarray]:
        first_row = 1
        while data := stream.read(max(1, BATCH_VALUES // dim) * row_dtype.itemsize):
            rows = np.frombuffer(data, row_dtype, len(data) // row_dtype.itemsize)
            if len(invalid := np.flatnonzero(rows["dim"] != dim)):
                reason = f"wrong dimension: {rows['dim'][invalid[0]]} coordinates, and {dim} in the first row"
                raise location.create_error(first_row + invalid[0], f"{reason}; copy or save the file again")
            first_row += len(rows)
            if len(data) % row_dtype.itemsize:
                raise location.create_error(
                    first_row, "the file ends inside this vector; copy or save it again"
                )
            yield np.ascontiguousarray(rows["values"])

    source = _create_source(location, generate_matrices(), dim, dtype, options)
    return replace(source, schema=replace(source.schema, vector="point"))  # so that it is not standardised


def _create_source(
    location: SourceLocation,
    matrices: Iterator[np.ndarray],
    width: int,
    dtype: np.dtype,
    options: ReadOptions,
) -> FileSource:
    """Return a source for `matrices` of `width` columns. All are coordinates unless `options` assigns roles."""
    selection = None
    if (
        options.columns
        or options.id not in (None, "id")
        or options.weight
        or options.group
        or options.extra_fields
    ):
        check_column_count(location, width)
        names = [str(index + 1) for index in range(width)]
        selection, _ = select_columns(
            location, names, [[0]] * width, replace(options, configured_columns=None)
        )
    else:
        check_dim(location, width)

    def generate_batches() -> Iterator[RowBatch]:
        rows = range(1, 1)
        for matrix in matrices:
            X, rows = (
                matrix.astype(dtype.newbyteorder("="), copy=False),
                range(rows.stop, rows.stop + len(matrix)),
            )
            if selection is None:
                yield RowBatch(
                    location, rows, EventBatch(X if X.dtype == np.float32 else X.astype(float, copy=False))
                )
            else:
                columns = {index: pa.chunked_array([X[:, index]]) for index in selection.used_indices}
                yield from ColumnConverter(location, selection, {}, columns, rows).convert_batches()

    schema = selection.build_schema() if selection else SourceSchema(width)
    declared_dtype = dtype.name if dtype.itemsize < 8 and dtype.kind != "b" else "float64"
    return FileSource(
        location.file, replace(schema, columns=None, dtype=declared_dtype), [], generate_batches()
    )
