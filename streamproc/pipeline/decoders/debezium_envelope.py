"""Parses one Debezium record, of any connector and converter, into its operation, rows and source."""

import json
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import msgspec

from streamproc.pipeline.decoders.connect import MAX_CACHED_SCHEMAS, index_fields, is_wrapper
from streamproc.pipeline.decoders.debezium_rows import AVRO, DOCUMENT, SCHEMALESS_JSON, RowEncoding
from streamproc.pipeline.decoders.debezium_values import parse_extended_scalar
from streamproc.pipeline.decoders.fields import convert_key_to_id

_decode_json = msgspec.json.Decoder().decode


class ChangeRecord(NamedTuple):
    """The parts of a change record's envelope."""

    op: object  # Debezium's letter, or None for an unwrapped row, which may be new or updated
    before: object = None
    after: object = None
    source: object = None
    encoding: RowEncoding = SCHEMALESS_JSON


TOMBSTONE = ChangeRecord("d")


def parse_record(value: object, payload: bytes, schema: bytes | None) -> ChangeRecord | None:
    """Return the change in `value`, or None if it changes no row.

    `payload` and `schema` are the results of `split_wrappers` for `value`.

    Raises:
        ValueError, RecursionError: `value` is not a JSON object.
    """
    if value is None:
        return TOMBSTONE
    if schema is not None:
        with suppress(msgspec.DecodeError):  # parsing the whole record gives the result or the error
            return _parse_change(_decode_json(payload), _parse_encoding(schema))
    record, encoding = (_decode_json(value), SCHEMALESS_JSON) if isinstance(value, bytes) else (value, AVRO)
    if is_wrapper(record):
        record, encoding = record["payload"], _build_encoding(record["schema"])
    return _parse_change(record, encoding)


@lru_cache(maxsize=MAX_CACHED_SCHEMAS)
def _parse_encoding(schema: bytes) -> RowEncoding:
    return _build_encoding(_decode_json(schema))


def _build_encoding(schema: object) -> RowEncoding:
    schemas = index_fields(schema)
    return RowEncoding(index_fields(schemas["after"]) if "op" in schemas and "after" in schemas else schemas)


def _parse_change(payload: object, encoding: RowEncoding) -> ChangeRecord | None:
    """Return None for heartbeats, schema changes, transaction markers and messages, which change no row."""
    if payload is None:
        return TOMBSTONE
    if not isinstance(payload, dict):
        raise ValueError("it is not an object")
    if "op" in payload and ("after" in payload or "before" in payload or type(payload.get("source")) is dict):
        if (op := payload["op"]) == "m":
            return None
        before, after = payload.get("before"), payload.get("after")
        if type(after) is str or type(before) is str:  # the MongoDB connector writes documents as JSON text
            before, after, encoding = _parse_document(before), _parse_document(after), DOCUMENT
        return ChangeRecord(str(op), before, after, payload.get("source"), encoding)
    if (
        ("ts_ms" in payload and len(payload) == 1)
        or ("ddl" in payload and type(payload.get("source")) is dict)
        or ("event_count" in payload and "data_collections" in payload)
    ):
        return None
    if payload.get("__deleted") in ("true", True) or payload.get("__op") == "d":
        return ChangeRecord("d", payload)
    connector = payload.get("__connector") or payload.get("__source_connector")
    return ChangeRecord(payload.get("__op"), None, payload, connector and {"connector": connector}, encoding)


def _parse_document(text: object) -> object:
    if not isinstance(text, str):
        return text
    try:
        return _decode_json(text)
    except msgspec.DecodeError:
        # MongoDB's strict mode writes NaN and Infinity bare, and they may be in a field that is not used.
        return json.loads(text)


def parse_row_id(key: object) -> str | None:
    """Return the id in a key. MongoDB's `{"$oid": "ab"}` and `{"$numberLong": "7"}` give their inner text."""
    row_id = convert_key_to_id(key)
    if row_id is not None and row_id.startswith(('{"$', '{ "$')):
        with suppress(ValueError, RecursionError):
            return parse_extended_scalar(_decode_json(row_id)) or row_id
    return row_id


def format_table_name(source: object) -> str | None:
    """Return the qualified name of the table in a record's `source`, or None if it names none."""
    if not isinstance(source, dict) or not (table := source.get("table")):
        return None
    return (
        f"{source.get('db')}.{schema}.{table}"
        if (schema := source.get("schema"))
        else f"{source.get('db')}.{table}"
    )
