"""Conversion of event records to label records, with the same decoding and validation as for the sketch."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from itertools import compress, repeat
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from streamproc.batches import EventBatch, RecordBatch, take_column
from streamproc.config import Config
from streamproc.pipeline.decoders.dispatch import create_decoder
from streamproc.pipeline.events.operations import (
    create_row_validator,
    derive_signed_items,
    derive_table_changes,
)
from streamproc.pipeline.sinks.label_clusterings import LabelModel
from streamproc.protocol import Label
from streamproc.results.assignment import ClusterAssignment, assign_clusters

CHUNK_ROWS = 8192  # converted to Python objects at a time, since a frame may hold a million rows
_MAX_EXPIRY_TIMESTAMP = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


class _PointChanges(NamedTuple):
    """The events that insert, move or delete a point. `indices` refer to their `EventBatch`."""

    indices: np.ndarray
    ids: pa.Array | None
    X: np.ndarray
    deleted: np.ndarray
    groups: pa.Array | None
    keys: pa.Array | None
    keeps_point: np.ndarray


class LabelChunk(NamedTuple):
    """The labels of n consecutive valid events, and arrays of shape (n,) that describe those events."""

    labels: list[Label]
    deleted: np.ndarray
    keeps_point: np.ndarray  # the event has no coordinates, so its id's existing label remains valid
    timestamps: np.ndarray | None  # event times in Unix milliseconds


def build_label_chunks(
    records: RecordBatch, config: Config, models: Mapping[str | None, LabelModel]
) -> Iterator[LabelChunk]:
    """Yield the labels of `records`, in order.

    Args:
        records: Records of the events topic. The sketch agent reports the invalid ones.
        config: The stream's configuration.
        models: The clustering of each key, or of None in a stream without keys. Other keys get no cluster.

    Raises:
        KafkaUnavailableError, TableTruncatedError: As in `RecordDecoder.decode_batch`, before the first label.
    """
    for part in create_decoder(config).decode_batch(records).parts:
        frame_rows = part.compute_frame_rows()
        for start in range(0, len(part.events), CHUNK_ROWS):
            changes = _derive_point_changes(part.events.take(slice(start, start + CHUNK_ROWS)), config)
            indices = changes.indices + start
            record_indices, rows = part.record_indices[indices], frame_rows[indices]
            offsets = records.offsets[record_indices]
            (clusters, distances, found), sequences = _assign_changes(changes, models, offsets + rows)
            timestamps = take_column(part.events.timestamps, indices)
            expiries: Iterable[datetime | msgspec.UnsetType] = repeat(msgspec.UNSET)
            if config.window_seconds:
                event_times = records.timestamps[record_indices] if timestamps is None else timestamps
                expiries = _compute_expiries(event_times, config.window_seconds).tolist()
            labels = map(
                Label,
                repeat(None) if changes.ids is None else changes.ids.cast(pa.large_string()).to_pylist(),
                np.where(found, clusters, None).tolist(),  # type: ignore[call-overload]
                np.where(found, distances, None).tolist(),  # type: ignore[call-overload]
                sequences.tolist(),
                records.partitions[record_indices].tolist(),
                offsets.tolist(),
                rows.tolist(),
                expiries,
                repeat(msgspec.UNSET) if changes.keys is None else changes.keys.to_pylist(),
                strict=False,
            )
            yield LabelChunk(list(labels), changes.deleted, changes.keeps_point, timestamps)


def encode_labels(chunk: LabelChunk, cutoff_ms: int = -1) -> Iterator[tuple[bytes | None, bytes | None]]:
    """Yield the key and value of each label or tombstone, except for event times up to `cutoff_ms`."""
    encode = msgspec.json.Encoder().encode
    is_omitted = chunk.keeps_point
    if chunk.timestamps is not None:
        is_omitted = is_omitted | (chunk.timestamps <= cutoff_ms)
    events = zip(chunk.labels, chunk.deleted.tolist(), strict=True)
    for label, is_deleted in compress(events, (~is_omitted).tolist()):
        if label.id is not None:
            yield label.id.encode(), None if is_deleted else encode(label)
        elif not is_deleted:
            yield None, encode(label)


def _assign_changes(
    changes: _PointChanges, models: Mapping[str | None, LabelModel], positions: np.ndarray
) -> tuple[ClusterAssignment, np.ndarray]:
    """Return each change's cluster in its key's clustering, and that clustering's sequence number or 0."""
    count = len(changes.indices)
    assignment = ClusterAssignment(np.zeros(count, np.int64), np.zeros(count), np.zeros(count, bool))
    sequences = np.zeros(count, np.int64)
    for key, rows in _group_rows(changes.keys):
        if (model := models.get(key)) is None:
            continue
        ids = take_column(changes.ids, rows)
        # Ties are broken by id. Events without ids may arrive one at a time, so they use their offsets.
        tie_keys = _fill_missing_ids(ids, positions[rows]) if model.clustering.ties else ids
        results = assign_clusters(
            model.clustering,
            changes.X[rows],
            ~changes.deleted[rows],
            take_column(changes.groups, rows),
            tie_keys,
        )
        for column, result in zip(assignment, results, strict=True):
            column[rows] = result
        sequences[rows] = model.record.sequence
    return assignment, sequences


def _group_rows(keys: pa.Array | None) -> Iterable[tuple[str | None, slice | np.ndarray]]:
    """Return each distinct key with the indices of its rows."""
    if keys is None:
        return [(None, slice(None))]
    encoded = keys.dictionary_encode(null_encoding="encode")
    codes = encoded.indices.to_numpy()
    row_groups = np.split(codes.argsort(kind="stable"), np.bincount(codes).cumsum())[:-1]
    return zip(encoded.dictionary.to_pylist(), row_groups, strict=True)


def _fill_missing_ids(ids: pa.Array | None, fallbacks: np.ndarray) -> pa.Array:
    fallback_ids = pa.array(fallbacks).cast(pa.large_string())
    return fallback_ids if ids is None else ids.cast(fallback_ids.type).fill_null(fallback_ids)


def _compute_expiries(event_times: np.ndarray, window_seconds: float) -> np.ndarray:
    """Return the expiry time, as a `datetime`, of each event time in Unix milliseconds."""
    timestamps, inverse_indices = np.unique(event_times, return_inverse=True)
    expiries = np.clip(timestamps / 1000 + window_seconds, 0, _MAX_EXPIRY_TIMESTAMP)
    return np.array([datetime.fromtimestamp(expiry, UTC) for expiry in expiries.tolist()])[inverse_indices]


def _derive_point_changes(events: EventBatch, config: Config) -> _PointChanges:
    traits, validator = config.mode_traits, create_row_validator(config.points)
    if not traits.requires_ids:
        inserts_only = "delete" not in traits.allowed_operations
        items, _ = derive_signed_items(events, config.points, validator, inserts_only=inserts_only)
        # The old points of updates follow the new ones, and repeat their rows.
        new_points = slice(np.count_nonzero(np.bincount(items.rows)))
        deleted = items.signs[new_points] < 0
        return _PointChanges(
            items.rows[new_points],
            take_column(items.ids, new_points),
            items.X[new_points],
            deleted,
            take_column(items.groups, new_points),
            take_column(items.partition_keys, new_points),
            np.zeros_like(deleted),
        )

    changes, _ = derive_table_changes(events, config.points, validator, config.records.id)
    X, keeps_point = changes.X, np.zeros_like(changes.deleted)
    if changes.keep is not None:
        # Only the shard's index knows the coordinates that a change omits, so its label has no cluster.
        X, keeps_point = np.where(changes.keep, np.nan, X), changes.keep.all(axis=1) & ~changes.deleted
        if events.is_key_change is not None:
            keeps_point &= ~events.is_key_change[changes.rows]
    return _PointChanges(
        changes.rows, changes.ids, X, changes.deleted, changes.groups, changes.partition_keys, keeps_point
    )
