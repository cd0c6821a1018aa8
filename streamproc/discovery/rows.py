"""Converts sampled records of any supported format to rows, without knowing which fields are coordinates."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import pyarrow as pa

from streamproc.batches import RecordBatch
from streamproc.config import Config
from streamproc.errors import UserError
from streamproc.files.json_lines import flatten_fields
from streamproc.pipeline.decoders.arrow import is_frame
from streamproc.pipeline.decoders.connect import unwrap_events
from streamproc.pipeline.decoders.debezium_values import parse_extended_scalar
from streamproc.pipeline.decoders.dispatch import deserialize_records
from streamproc.pipeline.decoders.fields import convert_key_to_id
from streamproc.pipeline.decoders.registry import has_magic_byte

MAX_ROWS_PER_FRAME = 100


class SampledRow(NamedTuple):
    """A record's fields by dotted path, the id that its key names, and its partition."""

    fields: dict[str, object]
    key: str | None
    partition: int


@dataclass
class SampledRows:
    """The rows of a sample. `is_debezium` is set if any record is a change record."""

    rows: list[SampledRow] = field(default_factory=list)
    is_debezium: bool = False
    has_tombstones: bool = False


def extract_rows(records: RecordBatch, config: Config) -> SampledRows:
    """Return the rows in `records`. Unreadable records are omitted.

    `config` must be in table mode, in which keys are deserialised too.

    Raises:
        UserError: No record holds a row.
    """
    values, keys, rejects = deserialize_records(records, config)
    sample = SampledRows()
    for payload, key, partition in zip(
        unwrap_events(values), keys or (), records.partitions.tolist(), strict=True
    ):
        if payload is None:
            sample.has_tombstones = True
            continue
        with suppress(ValueError, RecursionError, OSError, pa.ArrowException):
            for row in _parse_rows(payload, sample):
                fields = {path: _convert_value(item) for path, item in flatten_fields(row)}
                sample.rows.append(SampledRow(fields, convert_key_to_id(key), partition))
    if not sample.rows:
        raise UserError(_describe_unreadable_sample(records, config, [reject.reason for reject in rejects]))
    return sample


def _parse_rows(payload: object, sample: SampledRows) -> Iterator[dict]:
    if is_frame(payload):
        yield from pa.ipc.open_stream(payload).read_next_batch()[:MAX_ROWS_PER_FRAME].to_pylist()
        return
    row = msgspec.json.decode(payload) if isinstance(payload, bytes) else payload
    if isinstance(row, dict) and row.get("op") in ("c", "r", "u", "d") and {"before", "after"} & row.keys():
        sample.is_debezium, row = True, row.get("after")
        if isinstance(row, str):  # the MongoDB connector writes documents as JSON text
            row = msgspec.json.decode(row)
            row = _convert_extended_json(row)
    elif isinstance(row, dict) and ("__deleted" in row or "__op" in row):
        sample.is_debezium = True
        row = {name: item for name, item in row.items() if not name.startswith("__")}
    if isinstance(row, dict):
        yield row


def _convert_extended_json(value: object) -> object:
    if isinstance(value, list):
        return list(map(_convert_extended_json, value))
    if isinstance(value, dict):
        return parse_extended_scalar(value) or {
            name: _convert_extended_json(item) for name, item in value.items()
        }
    return value


def _convert_value(value: object) -> object:
    """Convert Avro's dates, decimals and bytes to JSON types."""
    return value if isinstance(value, str | int | float | None) else msgspec.to_builtins(value, enc_hook=str)


def _describe_unreadable_sample(records: RecordBatch, config: Config, reasons: list[str]) -> str:
    topic = config.topics.events
    if not (values := [value for value in records.values if value is not None]):
        return (
            f"{topic} has no records to sample; wait for one, or state the point with --columns or --sample"
        )
    if reasons:
        return f"no sampled record of {topic} can be read: {reasons[0]}"
    if has_magic_byte(values[0]) and not config.schema_registry:
        return f"the records of {topic} were written for a Schema Registry; pass --schema-registry URL"
    return (
        f"no sampled record of {topic} is a JSON object; one starts with {values[0][:40]!r}. "
        "For Protobuf without a registry, pass --protobuf-descriptor FILE and --protobuf-message NAME"
    )
