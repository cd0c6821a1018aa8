"""Chooses the `RecordDecoder` for a stream: events in JSON and Arrow frames, or Debezium's change records."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from streamproc.batches import (
    DecodedPart,
    DecodedRecords,
    RecordBatch,
    RecordDecoder,
    Reject,
    take_column,
)
from streamproc.config import Config
from streamproc.errors import UserError
from streamproc.pipeline.decoders.arrow import is_frame, read_frame
from streamproc.pipeline.decoders.columns import convert_table
from streamproc.pipeline.decoders.debezium import decode_changes
from streamproc.pipeline.decoders.json_events import decode_events
from streamproc.pipeline.decoders.registry import has_magic_byte, read_protobuf_values, remove_framing

# Consecutive small frames are merged, because one call to a sketch costs as much as many rows. This is the limit
# on their size once dictionaries are expanded.
_MAX_MERGED_BYTES = 32 << 20
_REGISTRY_HINT = "; if it was written for a Schema Registry, set `url` under [schema_registry]"


def create_decoder(config: Config, *, with_timestamps: bool = False) -> RecordDecoder:
    """Return the decoder for the record format in `config`. It is stateless and cheap to create.

    Its events have the rules applied. They have timestamps if the stream uses event time or `with_timestamps` is set.
    """
    decoder_type = DebeziumDecoder if config.records.format == "debezium" else EventDecoder
    return decoder_type(config, with_timestamps or config.mode_traits.uses_event_time)


def validate_record_format(config: Config) -> None:
    """Raise `UserError` if the Schema Registry's properties or the descriptor file are invalid. Sends no request."""
    deserialize_records(RecordBatch([]), config)


@dataclass(frozen=True)
class DebeziumDecoder:
    """The `RecordDecoder` for Debezium's change records."""

    config: Config
    with_timestamps: bool = False

    def decode_batch(self, records: RecordBatch) -> DecodedRecords:
        """See `RecordDecoder.decode_batch`."""
        values, keys, rejects = deserialize_records(records, self.config)
        timestamps = records.timestamps if self.with_timestamps else None
        part, parse_rejects = decode_changes(values, keys, lambda: records.headers, self.config, timestamps)
        rejects += _add_registry_hints(parse_rejects, values, self.config)
        return DecodedRecords(iter([part] if len(part.events) else []), rejects)


@dataclass(frozen=True)
class EventDecoder:
    """The `RecordDecoder` for single events and Arrow frames, which may alternate in one topic."""

    config: Config
    with_timestamps: bool = False

    def decode_batch(self, records: RecordBatch) -> DecodedRecords:
        """See `RecordDecoder.decode_batch`."""
        values, keys, rejects = deserialize_records(records, self.config)
        timestamps = records.timestamps if self.with_timestamps else None
        part, parse_rejects = decode_events(values, keys, self.config, timestamps)
        # A frame fails as JSON at its first byte, so searching only the failures costs JSON events nothing.
        frames = {index: value for index, _ in parse_rejects if is_frame(value := values[index])}
        parse_rejects = [reject for reject in parse_rejects if reject.index not in frames]
        rejects += _add_registry_hints(parse_rejects, values, self.config)
        return DecodedRecords(self._interleave_frames(records, part, frames, rejects, timestamps), rejects)

    def _interleave_frames(
        self,
        records: RecordBatch,
        single_events: DecodedPart,
        frames: dict[int, bytes],
        rejects: list[Reject],
        timestamps: np.ndarray | None,
    ) -> Iterator[DecodedPart]:
        """Yield `single_events` and the events of `frames` in record order, and add bad frames to `rejects`."""
        events, record_indices, _ = single_events
        positions = record_indices.searchsorted(list(frames)).tolist()
        frames_by_position: dict[int, list[int]] = {len(events): []}
        for position, index in zip(positions, frames, strict=True):
            frames_by_position.setdefault(position, []).append(index)
        start = 0
        for end, indices in sorted(frames_by_position.items()):
            if end > start:
                yield DecodedPart(events.take(slice(start, end)), record_indices[start:end])
            start = end
            for tables in self._group_frames(((index, frames[index]) for index in indices), rejects):
                records.event_count += sum(len(table) - 1 for table in tables.values())
                yield from self._convert_frames(tables, timestamps)

    def _group_frames(
        self, frames: Iterable[tuple[int, bytes]], rejects: list[Reject]
    ) -> Iterator[dict[int, pa.Table]]:
        """Yield runs of non-empty frames that share a schema, as tables by record index."""
        tables: dict[int, pa.Table] = {}
        schema, total_size = None, 0
        for index, value in frames:
            try:
                table = read_frame(value, self.config)
            except UserError as error:
                rejects.append(Reject(index, str(error)))
                continue
            # In the worst case, every row repeats all the text of a dictionary.
            max_size = len(table) * (table.get_total_buffer_size() + 8 * self.config.points.dim)
            # Tables without columns would lose their rows when concatenated.
            can_merge = (
                table.num_columns and table.schema == schema and total_size + max_size <= _MAX_MERGED_BYTES
            )
            if tables and not can_merge:
                yield tables
                tables, total_size = {}, 0
            if len(table):
                tables[index], schema = table, table.schema
                total_size += max_size
        if tables:
            yield tables

    def _convert_frames(
        self, tables: dict[int, pa.Table], timestamps: np.ndarray | None
    ) -> Iterator[DecodedPart]:
        first, *others = tables.values()
        indices, row_counts = list(tables), list(map(len, tables.values()))
        record_indices = np.repeat(indices, row_counts) if others else np.broadcast_to(indices, len(first))
        merged = pa.concat_tables([first, *others]) if others else first
        events = convert_table(merged, self.config, take_column(timestamps, record_indices))
        if others and any(
            errors is not None for errors in (events.errors, events.value_errors, events.old_errors)
        ):
            # A column of the wrong type is no error in a frame where it is all null.
            for index, table in tables.items():
                yield from self._convert_frames({index: table}, timestamps)
        else:
            yield DecodedPart(events, record_indices, is_frame=True)


def deserialize_records(
    records: RecordBatch, config: Config
) -> tuple[Sequence[object], Sequence[object] | None, list[Reject]]:
    """Return the values and keys without framing or Protobuf encoding. The keys are None if the stream ignores them."""
    keys = records.keys if config.mode_traits.requires_ids and config.records.id_from != "field" else None
    if config.records.protobuf_descriptor:
        values, rejects = read_protobuf_values(records.values, config.records)
        return values, keys, rejects
    if not config.schema_registry:
        return records.values, keys, []
    return remove_framing(records.values, keys, records.headers, config.schema_registry)


def _add_registry_hints(rejects: list[Reject], values: Sequence[object], config: Config) -> list[Reject]:
    if config.schema_registry:
        return rejects
    return [
        Reject(index, reason + _REGISTRY_HINT * has_magic_byte(values[index])) for index, reason in rejects
    ]
