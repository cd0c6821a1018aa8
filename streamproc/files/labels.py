"""Labelling of a file's rows, and writing of the labels as CSV, JSON Lines or Parquet."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import IO, TYPE_CHECKING

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from streamproc.batches import EventBatch, Operation
from streamproc.column_names import format_names
from streamproc.errors import UserError
from streamproc.files.source import FileSource
from streamproc.protocol import Clustering

if TYPE_CHECKING:
    import sketches

LABEL_SCHEMA = pa.schema({"cluster": pa.int64(), "distance": pa.float64(), "problem": pa.string()})
_PROBLEMS = ("excluded by --where", "deletion", "missing value", "not a number", "out of range")
_FORMULA_PATTERN = r"^\s*[-=+@]|^[\t\r]"
_NEGATIVE_NUMBER_PATTERN = r"^-\d+(\.\d+)?$"


def find_center_columns(
    source: FileSource, record: Clustering, latitude_first: bool = False
) -> list[int] | slice:
    """Return the columns of the points of `source` that correspond to the coordinates of the centres of `record`.

    `latitude_first` states that unnamed haversine coordinates start with the latitude.

    Raises:
        UserError: If `record` has no clusters, or its dimension does not match.
    """
    if not record.clusters:
        raise UserError(f"clustering {record.sequence} has no clusters to label with; insert points first")
    schema, dim = source.schema, len(record.clusters[0].center)
    if (order := schema.find_coordinate_order(record.columns, record.metric, latitude_first)) and len(
        order
    ) == dim:
        return order
    if schema.dim == dim:
        return slice(None)
    if record.positions and schema.dim > max(record.positions):
        return record.positions
    names = f" ({format_names(schema.columns)})" if schema.columns else ""
    raise UserError(
        f"wrong dimension: {source.name} has {schema.dim} coordinates a point{names}, and the clustering has "
        f"{dim}; choose them with --columns"
    )


def has_size_bounds(record: Clustering) -> bool:
    """Return whether the clustering `record` has a minimum or maximum cluster size."""
    return bool(record.constraints and (record.constraints.min_size or record.constraints.max_size))


def fill_missing_values(X: np.ndarray, source: FileSource, record: Clustering) -> np.ndarray:
    """Return the points `X`, shape (n, dim), with `record.fill` in place of NaN. An absent vector stays NaN."""
    if record.fill is None or not (is_missing := np.isnan(X)).any():
        return X
    if source.schema.vector:
        is_missing[is_missing.all(axis=1)] = False
    return np.where(is_missing, record.fill, X)


def build_label_tables(
    source: FileSource,
    record: Clustering,
    columns: list[int] | slice,
    clustering: sketches.Clustering | None = None,
) -> Iterator[pa.Table]:
    """Yield one label for each row of `source`, in order. `columns` is the result of `find_center_columns`.

    Each table has the columns `id` or `row`, `cluster`, `distance` and `problem`. `clustering` is
    `result_of(record)`, if the caller has it.
    """
    from streamproc.results import assign_clusters, result_of  # loads numba

    clustering = result_of(record) if clustering is None else clustering
    first_row, has_ids = 1, None
    for batch in source.batches:
        events = batch.events
        X = fill_missing_values(events.points[:, columns], source, record)
        is_deletion = events.match_operation(Operation.DELETE)
        is_skipped = np.zeros(len(X), bool) if events.is_skipped is None else events.is_skipped
        clusters, distances, is_labelled = assign_clusters(
            clustering, X, ~is_deletion & ~is_skipped, events.groups
        )
        is_unlabelled = None if is_labelled.all() else ~is_labelled
        identifiers = build_row_identifiers(events, first_row, has_ids)
        has_ids = "id" in identifiers
        yield pa.table(
            {
                **identifiers,
                "cluster": pa.array(clusters, pa.int64(), mask=is_unlabelled),
                "distance": pa.array(distances, pa.float64(), mask=is_unlabelled),
                "problem": _describe_problems(X, is_skipped, is_deletion, is_unlabelled),
            }
        )
        first_row += len(X)


def build_row_identifiers(events: EventBatch, first_row: int, has_ids: bool | None) -> dict[str, pa.Array]:
    """Return the column `id`, or else `row`. `has_ids` is None for a file's first batch, which decides."""
    if has_ids is None:
        has_ids = events.ids is not None and events.ids.null_count < len(events)
    return {"id": events.ids} if has_ids else {"row": pa.array(np.arange(first_row, first_row + len(events)))}


def count_problems(tables: Iterable[pa.Table], problem_counts: Counter[str]) -> Iterator[pa.Table]:
    """Yield the label `tables`, and add their unlabelled rows to `problem_counts`."""
    for table in tables:
        for entry in table["problem"].drop_null().value_counts().to_pylist():
            problem_counts[entry["values"]] += entry["counts"]
        yield table


def write_csv(tables: Iterable[pa.Table], sink: IO[bytes]) -> None:
    """Write the label `tables` to `sink` as CSV, with ids and keys that a spreadsheet cannot run as formulas."""
    for index, table in enumerate(tables):
        if index == 0:
            sink.write(",".join(table.column_names).encode() + b"\n")
        for position, name in enumerate(table.column_names):
            if name in ("id", "key") and pa.types.is_string(table[name].type):
                table = table.set_column(position, name, escape_formulas(table[name]))
        pyarrow.csv.write_csv(table, sink, pyarrow.csv.WriteOptions(include_header=False, batch_size=1 << 14))


def escape_formulas(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return `text` with an apostrophe before each value that a spreadsheet would run as a formula."""
    is_formula = pc.match_substring_regex(text, _FORMULA_PATTERN)
    if not pc.any(is_formula).as_py():
        return text
    is_formula = pc.and_not(is_formula, pc.match_substring_regex(text, _NEGATIVE_NUMBER_PATTERN))
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text)


def write_json_lines(tables: Iterable[pa.Table], sink: IO[bytes]) -> None:
    """Write the label `tables` to `sink` as one JSON object a row."""
    encoder = msgspec.json.Encoder()
    for table in map(_cast_ids_to_text, tables):
        row_type = msgspec.defstruct("Line", table.column_names, gc=False)
        columns = (column.to_pylist() for column in table.columns)
        sink.write(encoder.encode_lines(map(row_type, *columns, strict=True)))


def write_parquet(tables: Iterable[pa.Table], sink: IO[bytes]) -> None:
    """Write the label `tables` to `sink` as Parquet."""
    import pyarrow.parquet

    with ExitStack() as stack:
        writer = None
        for table in map(_cast_ids_to_text, tables):
            writer = writer or stack.enter_context(
                pyarrow.parquet.ParquetWriter(sink, table.schema, use_dictionary=["cluster", "problem"])
            )
            writer.write_table(table)


def _describe_problems(
    X: np.ndarray, is_skipped: np.ndarray, is_deletion: np.ndarray, is_unlabelled: np.ndarray | None
) -> pa.Array:
    if is_unlabelled is None:
        return pa.nulls(len(X), pa.string())
    codes = np.select(
        [is_skipped, is_deletion, np.isnan(X).any(axis=1), np.isinf(X).any(axis=1)], [0, 1, 2, 3], 4
    )
    return pa.array(_PROBLEMS).take(pa.array(codes, mask=~is_unlabelled))


def _cast_ids_to_text(table: pa.Table) -> pa.Table:
    """A column has one type in the output, and an id in a later table may not be an integer."""
    return table.set_column(0, "id", table["id"].cast(pa.string())) if "id" in table.column_names else table


WRITERS: dict[str, Callable[[Iterable[pa.Table], IO[bytes]], None]] = {
    "csv": write_csv,
    "jsonl": write_json_lines,
    "parquet": write_parquet,
}
