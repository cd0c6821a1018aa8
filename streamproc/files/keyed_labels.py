"""Labelling of each row of a file from the clustering of its own key."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamproc.files.labels import LABEL_SCHEMA, build_label_tables, build_row_identifiers, has_size_bounds
from streamproc.files.source import FileSource, RowBatch
from streamproc.protocol import Clustering
from streamproc.results import result_of


def build_keyed_label_tables(
    source: FileSource,
    records: Mapping[str, Clustering],
    key_field: str,
    columns: list[int] | slice,
    report_notes: Callable[[list[str]], None],
) -> Iterator[pa.Table]:
    """Yield the tables of `build_label_tables` with a `key` column, from the `records` by key.

    `key_field` names the keys in each batch's `raw_fields`. If any key has size bounds, all rows are held in
    memory, because the labels of a key then depend on each other.
    """
    get_clustering = cache(lambda key: result_of(records[key]))

    def label_key(key: str | None, batches: list[RowBatch]) -> Iterable[pa.Table]:
        if key is None or key not in records:
            row_count = sum(len(batch.events) for batch in batches)
            problems = pa.repeat("missing key" if key is None else "unknown key", row_count)
            nulls = [pa.nulls(row_count, field.type) for field in LABEL_SCHEMA][:-1]
            return [pa.table([*nulls, problems], schema=LABEL_SCHEMA)]
        key_source = replace(source, batches=iter(batches))
        if not has_size_bounds(records[key]):
            return build_label_tables(key_source, records[key], columns, get_clustering(key))
        from streamproc.files.bounded_labels import build_bounded_label_tables  # loads SciPy

        return build_bounded_label_tables(
            key_source,
            records[key],
            columns,
            lambda notes: report_notes([f"Key {key!r}: {note}" for note in notes]),
        )

    is_bounded = any(map(has_size_bounds, records.values()))
    first_row, has_ids = 1, None
    for batches in [list(source.batches)] if is_bounded else ([batch] for batch in source.batches):
        key_columns = [_read_keys(batch, key_field) for batch in batches]
        labels = _label_by_key(batches, key_columns, label_key)
        for batch, keys in zip(batches, key_columns, strict=True):
            identifiers = build_row_identifiers(batch.events, first_row, has_ids)
            has_ids, first_row = "id" in identifiers, first_row + len(keys)
            batch_labels, labels = labels[: len(keys)], labels[len(keys) :]
            yield pa.table(
                identifiers | {"key": keys} | {name: batch_labels[name] for name in LABEL_SCHEMA.names}
            )


def _read_keys(batch: RowBatch, key_field: str) -> pa.Array:
    fields = batch.events.raw_fields
    return (
        pa.nulls(len(batch.events), pa.string())
        if fields is None
        else pc.cast(fields.field(key_field), pa.string())
    )


def _label_by_key(
    batches: list[RowBatch],
    key_columns: list[pa.Array],
    label_key: Callable[[str | None, list[RowBatch]], Iterable[pa.Table]],
) -> pa.Table:
    """Call `label_key` once for each key, and return the labels of all `batches` in row order."""
    parts: dict[str | None, list[tuple[RowBatch, np.ndarray]]] = {}
    offset = 0
    for batch, keys in zip(batches, key_columns, strict=True):
        encoded = keys.dictionary_encode(null_encoding="encode")
        codes, lines = encoded.indices.to_numpy(), np.asarray(batch.lines)
        row_groups = np.split(codes.argsort(kind="stable"), np.cumsum(np.bincount(codes))[:-1])
        for key, rows in zip(encoded.dictionary.to_pylist(), row_groups, strict=True):
            part = RowBatch(batch.location, lines[rows], batch.events.take(rows))
            parts.setdefault(key, []).append((part, offset + rows))
        offset += len(keys)
    tables = [
        table.select(LABEL_SCHEMA.names)
        for key, pairs in parts.items()
        for table in label_key(key, [part for part, _ in pairs])
    ]
    row_indices = np.concatenate([rows for pairs in parts.values() for _, rows in pairs])
    return pa.concat_tables(tables).take(row_indices.argsort())
