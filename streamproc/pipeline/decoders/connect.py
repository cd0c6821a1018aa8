"""Kafka Connect's JSON encoding: the `{"schema": ..., "payload": ...}` wrapper, and its binary decimals."""

from base64 import b64decode
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeGuard

import msgspec

# A Kafka Connect schema as parsed JSON. It is empty where the record has none.
type Schema = dict[str, Any]

_MAX_SCALE = 16_383  # PostgreSQL's limit
MAX_CACHED_SCHEMAS = 64
_NULL = msgspec.Raw(b"null")


class Wrapper(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """A wrapped record whose two parts are still JSON text."""

    schema: msgspec.Raw
    payload: msgspec.Raw


_decode_wrapper = msgspec.json.Decoder(Wrapper).decode
_decode_raw = msgspec.json.Decoder(msgspec.Raw).decode


def is_wrapper(value: object) -> TypeGuard[dict[str, Any]]:
    """Return whether the parsed record `value` has exactly the fields `schema` and `payload`."""
    return isinstance(value, dict) and len(value) == 2 and "schema" in value and "payload" in value


def split_wrapper(value: object) -> Wrapper | None:
    """Return the parts of `value` if it is the JSON text of a wrapper, and otherwise None."""
    if not isinstance(value, bytes) or b'"payload"' not in value:
        return None
    try:
        return _decode_wrapper(value)
    except ValueError, RecursionError:
        return None


def split_wrappers(values: Sequence[object]) -> tuple[list[Any], list[bytes | None]]:
    """Return the payload and the schema of each value as JSON text. A value that is not a wrapper has no schema.

    A schema is most of a record's bytes, so one that repeats the previous wrapper's is compared and not parsed.
    The payload is then all the remaining text. If that is not valid JSON, the value is not a wrapper after all.
    """
    payloads: list[Any] = list(values)
    schemas: list[bytes | None] = [None] * len(values)
    prefix, schema = b"", None
    for index, value in enumerate(payloads):
        if schema and type(value) is bytes and value.startswith(prefix) and value.endswith(b"}"):
            payloads[index], schemas[index] = value[len(prefix) : -1], schema
        elif wrapper := split_wrapper(value):
            schema = bytes(wrapper.schema)
            prefix = b'{"schema":%b,"payload":' % schema
            payloads[index], schemas[index] = bytes(wrapper.payload), schema
    return payloads, schemas


def unwrap_events(values: Sequence[object]) -> list[object]:
    """Return the payload of each wrapped event, and every other value unchanged.

    A payload is None if it is null, a dict if it had binary decimals to convert, and otherwise JSON text.
    """
    payloads, schemas = split_wrappers(values)
    for index, (payload, schema) in enumerate(zip(payloads, schemas, strict=True)):
        if schema is None:
            continue
        try:
            if _decode_raw(payload) == _NULL:
                payloads[index] = None
        except ValueError, RecursionError:
            payloads[index] = values[index]
            continue
        if scales := find_decimal_scales(schema):
            with suppress(ValueError, RecursionError):
                if isinstance(event := msgspec.json.decode(payload), dict):
                    payloads[index] = _convert_decimals(event, scales, "")
    return payloads


def index_fields(schema: object, prefix: str = "") -> dict[str, Schema]:
    """Return the schema of each field of a struct `schema`, nested ones included, by dotted path."""
    schemas: dict[str, Schema] = {}
    fields = schema.get("fields") if isinstance(schema, dict) else None
    for field in fields if isinstance(fields, list) else ():
        if isinstance(field, dict):
            path = f"{prefix}{field.get('field')}"
            schemas[path] = field
            schemas |= index_fields(field, f"{path}.")
    return schemas


def get_decimal_scale(schema: object) -> Any:
    """Return the scale parameter of a decimal's `schema`, or None for any other type."""
    parameters = schema.get("parameters") if isinstance(schema, dict) else None
    return parameters.get("scale") if isinstance(parameters, dict) else None


def parse_decimal(value: str | bytes, scale: int | str) -> float:
    """Convert a big-endian unscaled integer, raw or base64, to the nearest float.

    Raises:
        ValueError, TypeError, OverflowError: `value` or `scale` is invalid.
    """
    unscaled, scale = int.from_bytes(decode_base64(value), signed=True), int(scale)
    if abs(scale) > _MAX_SCALE:
        raise ValueError(f"scale {scale} exceeds {_MAX_SCALE}")
    # Python rounds the quotient of two integers correctly, so this equals parsing the decimal's text.
    return unscaled / 10**scale if scale >= 0 else float(unscaled * 10**-scale)


def decode_base64(value: str | bytes) -> bytes:
    """Return a binary field, which JSON holds as base64 text and Avro as bytes."""
    return value if isinstance(value, bytes) else b64decode(value, validate=True)


@lru_cache(maxsize=MAX_CACHED_SCHEMAS)
def find_decimal_scales(schema_text: bytes) -> dict[str, Any]:
    """Return the scale of each binary decimal in a schema, by dotted path. An unreadable schema has none."""
    try:
        fields = index_fields(msgspec.json.decode(schema_text))
    except ValueError, RecursionError:
        return {}
    scales = {path: get_decimal_scale(field.get("items", field)) for path, field in fields.items()}
    return {path: scale for path, scale in scales.items() if scale is not None}


def _convert_decimals(value: Any, scales: dict[str, Any], path: str) -> Any:
    if isinstance(value, dict):
        prefix = f"{path}." if path else ""
        return {name: _convert_decimals(field, scales, prefix + name) for name, field in value.items()}
    if path in scales:
        if isinstance(value, list):
            return [_convert_decimals(item, scales, path) for item in value]
        if isinstance(value, str):
            with suppress(ValueError, TypeError, OverflowError):
                # A JDBC source writes integer ids as decimals of scale 0, which must stay exact.
                if int(scales[path]) == 0:
                    return int.from_bytes(decode_base64(value), signed=True)
                return parse_decimal(value, scales[path])
    return value
