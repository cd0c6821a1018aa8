"""Reads and writes Arrow IPC frames, which hold many events in one record."""

import struct
from collections.abc import Iterator
from typing import TypeGuard

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamproc.batches import is_list, is_number, is_text
from streamproc.config import Config
from streamproc.config_tables import EVENT_FIELDS
from streamproc.errors import UserError
from streamproc.pipeline.decoders.columns import find_column
from streamproc.pipeline.events.field_values import is_scalar_type

# Every IPC stream starts with these bytes, and no JSON text can.
FRAME_MAGIC = b"\xff\xff\xff\xff"
# Written frames stay below Kafka's default limit of 1 MB per record.
TARGET_FRAME_BYTES = 900_000
# Limits on the decompressed contents that a frame may declare.
MAX_BYTES = 64 << 20
MAX_VALUES = 16 << 20
MAX_ROWS = 1 << 20
MAX_MESSAGES = 1024


def is_frame(value: object) -> TypeGuard[bytes]:
    """Return whether the record `value` starts as an Arrow IPC stream does."""
    return isinstance(value, bytes) and value.startswith(FRAME_MAGIC)


def write_frames(table: pa.Table) -> Iterator[tuple[int, bytes]]:
    """Serialise `table` as frames of at most `TARGET_FRAME_BYTES`, and yield each with its row count.

    Raises:
        UserError: A single row exceeds that size.
    """
    rows_per_frame = max(1, int(0.9 * TARGET_FRAME_BYTES * len(table) / max(table.nbytes, 1)))
    for start in range(0, len(table), rows_per_frame):
        yield from _serialize_or_split(table.slice(start, rows_per_frame))


def read_frame(value: bytes, config: Config) -> pa.Table:
    """Return the columns of the frame `value` that `config` uses, with their buffers fully validated.

    Raises:
        UserError: The frame is malformed, exceeds a limit, or has a column of an unsupported type.
    """
    try:
        _check_declared_sizes(value)
        options = pa.ipc.IpcReadOptions(use_threads=False)
        table = pa.ipc.open_stream(pa.BufferReader(value), options=options).read_all()
        _check_limit(len(table), min(MAX_ROWS, MAX_VALUES // config.points.dim), "rows")
        table = _select_event_columns(table, config)
        extra_fields = (*config.extra_fields, "old") if config.extra_fields else ()
        for name, column in zip(table.column_names, table.columns, strict=True):
            if not _is_supported_type(column.type, name in extra_fields):
                raise UserError(f"`{name}` has the unsupported type {str(column.type)[:100]}")
            _check_limit(sum(map(_validate_array, column.chunks)), MAX_BYTES, "bytes of text")
        return table
    except UserError:
        raise
    except (pa.ArrowException, OSError, ValueError, struct.error) as error:
        raise UserError(f"malformed Arrow frame: {str(error)[:200]}") from None


def _serialize_or_split(table: pa.Table) -> Iterator[tuple[int, bytes]]:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    frame = sink.getvalue()
    if frame.size <= TARGET_FRAME_BYTES:
        yield len(table), frame.to_pybytes()
    elif len(table) == 1:
        raise UserError(f"one row takes {frame.size:,} bytes, too many for a Kafka record; shorten its id")
    else:
        yield from _serialize_or_split(table.slice(0, len(table) // 2))
        yield from _serialize_or_split(table.slice(len(table) // 2))


def _select_event_columns(table: pa.Table, config: Config) -> pa.Table:
    """Drop unused columns, and move nested ones to the top level under their dotted names."""
    points = config.points
    used_names = {
        "point",
        *EVENT_FIELDS,
        config.records.id,
        points.vector or "point",
        *(points.columns or ()),
    }
    if config.key_by and not config.mode_traits.requires_ids:
        used_names.add("old_key")
    for role, name in (("weight", points.weight), ("group", points.group)):
        used_names |= {role, f"old_{role}", name} if name else set()
    if config.mode_traits.requires_ids:
        used_names -= {"old", "old_weight", "old_group"} - {
            *(points.columns or ()),
            points.weight,
            points.group,
        }
    used_names.update(config.extra_fields)
    names = table.column_names
    selected = table.select([i for i, name in enumerate(names) if name in used_names])
    selected.validate()
    for path in sorted(path for path in used_names.difference(names) if "." in path):
        parents = table.select([i for i, name in enumerate(names) if path.startswith(f"{name}.")])
        parents.validate()
        if (column := find_column(parents, path)) is not None:
            selected = selected.append_column(path, column)
    return selected


def _check_limit(amount: float, limit: int, unit: str) -> None:
    if not 0 <= amount <= limit:
        raise UserError(
            f"the Arrow frame declares {amount:,.0f} {unit}, and the limit is {limit:,}; split it"
        )


def _is_supported_type(data_type: pa.DataType, is_extra_field: bool) -> bool:
    """Return whether an event's field can have `data_type`. Other types are refused before validation."""
    if is_extra_field and is_scalar_type(data_type):
        return True
    if pa.types.is_dictionary(data_type):
        return is_text(data_type.value_type) or is_number(data_type.value_type)
    if pa.types.is_struct(data_type):
        # Reading each name also verifies that it is UTF-8, which Arrow's validation does not.
        return all(field.name and _is_supported_type(field.type, is_extra_field) for field in data_type)
    return (
        is_number(data_type.value_type) if is_list(data_type) else is_number(data_type) or is_text(data_type)
    )


def _validate_array(array: pa.Array) -> int:
    """Validate `array`, and return the size in bytes of the text that its views and dictionaries expand to."""
    size = 0
    if pa.types.is_struct(array.type):
        size = sum(_validate_array(array.field(i)) for i in range(array.type.num_fields))
    elif pa.types.is_dictionary(array.type):
        _validate_array(array.dictionary)
    elif pa.types.is_string_view(array.type) and len(array):
        size = int(np.frombuffer(array.buffers()[1], np.uint32, 4 * len(array))[::4].sum(dtype=np.int64))
        _check_limit(size, MAX_BYTES, "bytes of text")
    array.validate(full=True)
    if pa.types.is_dictionary(array.type) and is_text(array.type.value_type):
        lengths = pc.binary_length(array.dictionary.cast(pa.large_string()))
        size = array.dictionary.nbytes + (pc.sum(lengths.take(array.indices)).as_py() or 0)
    return size


def _check_declared_sizes(value: bytes) -> None:
    """Check the sizes in a frame's headers before reading it, because Arrow allocates whatever they declare."""
    byte_count = value_count = 0.0
    for message_count, message in enumerate(pa.ipc.MessageReader.open_stream(pa.BufferReader(value)), 1):
        _check_limit(message_count, MAX_MESSAGES, "or more batches")
        if message.metadata_version < pa.ipc.MetadataVersion.V5:
            # Older headers can declare compression in another field.
            raise UserError("the Arrow frame's format predates Arrow 1.0; write it with a newer library")
        if message.type not in ("record batch", "dictionary"):
            continue
        header = _FlatBufferReader(message.metadata.to_pybytes())
        batch = header.find_field(header.root, 2)  # Message.header
        if message.type == "dictionary":
            batch = header.find_field(batch, 1)  # DictionaryBatch.data
        value_count += header.read_pairs(batch, 1)[:, 0].sum(dtype=float)  # RecordBatch.nodes: length, nulls
        buffers = header.read_pairs(batch, 2)  # RecordBatch.buffers: offset, length
        byte_count += buffers[:, 1].sum(dtype=float)
        if header.find_field(batch, 3):  # RecordBatch.compression: each buffer starts with its full length
            starts = buffers[buffers[:, 1] > 0, 0].tolist()
            if any(start >= message.body.size for start in starts):
                raise ValueError("a buffer lies outside the frame")
            byte_count += sum(max(0, struct.unpack_from("<q", message.body, start)[0]) for start in starts)
        _check_limit(byte_count, MAX_BYTES, "bytes")
        _check_limit(value_count, 2 * MAX_VALUES, "values")


class _FlatBufferReader:
    """Reads the sizes in Arrow's Message.fbs, which pyarrow does not expose."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.root = self._read_integer("<I", 0)

    def find_field(self, table_offset: int, field_index: int) -> int:
        """Return the offset of the table or vector in a field, or 0 if the field is absent."""
        if not table_offset:
            raise ValueError("a batch has no header")
        vtable = table_offset - self._read_integer("<i", table_offset)
        slot = 4 + 2 * field_index
        offset = self._read_integer("<H", vtable + slot) if slot < self._read_integer("<H", vtable) else 0
        return offset and table_offset + offset + self._read_integer("<I", table_offset + offset)

    def read_pairs(self, table_offset: int, field_index: int) -> np.ndarray:
        """Return a vector of structs of two int64 as an (n, 2) array. It is unsigned, so a negative size is huge."""
        vector = self.find_field(table_offset, field_index)
        count = vector and self._read_integer("<I", vector)
        return np.frombuffer(self._data, "<u8", 2 * count, vector + 4).reshape(count, 2)

    def _read_integer(self, struct_format: str, offset: int) -> int:
        return struct.unpack_from(struct_format, self._data, offset)[0]
