"""Parses column values in Debezium's encodings: decimals, vectors, geometries and MongoDB's extended JSON."""

import re
import struct
from base64 import b64encode
from decimal import Decimal
from typing import Any

import msgspec

from streamproc.pipeline.decoders.connect import Schema, decode_base64, get_decimal_scale, parse_decimal
from streamproc.pipeline.decoders.fields import convert_key_to_id, get_field

MISSING = float("nan")
NO_SCHEMA: Schema = {}
# For values from a source that never encodes bytes as base64 text, such as Avro or a JSON column.
LITERAL_SCHEMA: Schema = {"literal": True}

_PLACEHOLDER = b"__debezium_unavailable_value"
PLACEHOLDER_TEXTS = {_PLACEHOLDER.decode(), b64encode(_PLACEHOLDER).decode(), _PLACEHOLDER.hex()}
PLACEHOLDER_NUMBERS = list(_PLACEHOLDER)
_PLACEHOLDER_POINTS = ([-99999999.0, -99999999.0], [179.999999, 89.999999])  # geometry, geography
_BASE64 = re.compile(r"(?:[A-Za-z0-9+/]{4})*[A-Za-z0-9+/]{2}[A-Za-z0-9+/=]{2}")
_EXTENDED_JSON_SCALARS = {"$oid", "$numberInt", "$numberLong", "$numberDouble", "$numberDecimal"}
_UNKNOWN_SCALE = (
    "may be a binary decimal, whose scale is only in the schema; "
    "set decimal.handling.mode=double on the connector, and take a new snapshot"
)


class UnchangedValueError(Exception):
    """Debezium omitted the column, because it is large and the update did not change it."""


class UnreadableValueError(Exception):
    """A value cannot be parsed. The message continues a sentence that begins with the column's name."""


def raise_if_placeholder(value: object) -> None:
    """Raise `UnchangedValueError` if `value` is Debezium's placeholder, in the encoding of any column type."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    elif isinstance(value, dict) and len(value) == 1:  # hstore
        value = next(iter(value))
    if value in PLACEHOLDER_TEXTS if isinstance(value, str) else value in (_PLACEHOLDER, PLACEHOLDER_NUMBERS):
        raise UnchangedValueError


def parse_number(value: object, schema: Schema) -> float | None:
    """Return a numeric column as a float, or None for NULL.

    Raises:
        UnchangedValueError: `value` is the placeholder.
        UnreadableValueError: `value` is not a number, or is a decimal of unknown scale.
    """
    if value is None or type(value) is float:
        return value
    try:
        if isinstance(value, int | Decimal):
            return float(value)
        raise_if_placeholder(value)
        if isinstance(value, dict) and value.keys() == {"scale", "value"}:
            return parse_decimal(value["value"], value["scale"])
        if (text := parse_extended_scalar(value)) is not None and get_field(value, "$oid") is None:
            return float(text)
        if not isinstance(value, str | bytes):
            raise TypeError
        if (scale := get_decimal_scale(schema)) is not None:
            return parse_decimal(value, scale)
        # In JSON without a schema, "1234" is both a decimal in string mode and the base64 of another decimal.
        is_text = schema is LITERAL_SCHEMA or schema.get("type") == "string"
        if isinstance(value, bytes) or (not is_text and _BASE64.fullmatch(value)):
            raise UnreadableValueError(f"holds {_format_value(value)}, which {_UNKNOWN_SCALE}")
        return float(value)
    except ValueError, TypeError, ArithmeticError:
        raise UnreadableValueError(f"holds {_format_value(value)}, which is not a number") from None


def parse_group(value: object, _schema: Schema) -> str | None:
    """Return an integer or text column as text, or None for NULL. Raises as `parse_number` does."""
    raise_if_placeholder(value)
    if (text := parse_extended_scalar(value)) is not None:
        return text
    if isinstance(value, float | dict | list | bytes):
        raise UnreadableValueError(f"holds {_format_value(value)}, but a group is an integer or text")
    return convert_key_to_id({"group": value})


def parse_scalar(value: object, schema: Schema) -> object:
    """Return the value of a key, timestamp or rule column. Raises as `parse_number` does."""
    raise_if_placeholder(value)
    if isinstance(value, dict):
        if value.keys() == {"scale", "value"}:
            return parse_number(value, schema)
        value = value.get("$date", value)  # MongoDB's dates hold ISO 8601, milliseconds or a $numberLong
        return parse_extended_scalar(value) or value
    return value if get_decimal_scale(schema) is None else parse_number(value, schema)


def parse_vector(value: object, schema: Schema) -> list[float] | None:
    """Return the coordinates in an array, its JSON text, a pgvector, a geometry or a GeoJSON point.

    Returns None for NULL. Raises as `parse_number` does.
    """
    if value is None:
        return None
    raise_if_placeholder(value)
    if isinstance(value, str):
        value, schema = parse_json_column(value), LITERAL_SCHEMA
    if isinstance(value, dict):
        if "wkb" in value:
            return parse_geometry(value)
        if value.get("type") == "Point":
            value = value.get("coordinates")
    if not isinstance(value, list):
        raise UnreadableValueError(
            f"holds {_format_value(value)}, which is neither an array of numbers nor a PostGIS or GeoJSON point"
        )
    if set(map(type, value)) == {float}:
        return value
    item_schema = schema["items"] if isinstance(schema.get("items"), dict) else NO_SCHEMA
    numbers = [parse_number(item, schema if schema is LITERAL_SCHEMA else item_schema) for item in value]
    raise_if_placeholder(numbers)
    return [MISSING if number is None else number for number in numbers]


def parse_json_column(text: str) -> object:
    """Return the content of a JSON column, or raise `UnreadableValueError`."""
    try:
        return msgspec.json.decode(text)
    except ValueError, RecursionError:
        raise UnreadableValueError(f"holds {_format_value(text)}, which is not JSON") from None


def parse_extended_scalar(value: object) -> str | None:
    """Return the text in MongoDB's `{"$oid": ...}` or `{"$numberLong": ...}` and the like, or else None."""
    if isinstance(value, dict) and len(value) == 1:
        ((name, text),) = value.items()
        if name in _EXTENDED_JSON_SCALARS and isinstance(text, str):
            return text
    return None


def parse_geometry(value: dict[str, Any]) -> list[float] | None:
    """Return x, y and any z of a point in extended or ISO well-known binary, ignoring a measure.

    Returns None for an empty point. Raises as `parse_number` does.
    """
    try:
        wkb = decode_base64(value["wkb"])
        byte_order = {0: ">", 1: "<"}[wkb[0]]
        (flags,) = struct.unpack_from(f"{byte_order}I", wkb, 1)
        iso_dimensions, geometry_type = divmod(flags & 0x0FFFFFFF, 1000)
        if geometry_type != 1:
            raise UnreadableValueError(
                "holds a geometry that is not a point; add a column with its ST_Centroid"
            )
        dim = 3 if flags & 0x80000000 or iso_dimensions in (1, 3) else 2
        point = list(struct.unpack_from(f"{byte_order}{dim}d", wkb, 9 if flags & 0x20000000 else 5))
    except ValueError, TypeError, LookupError, struct.error:
        raise UnreadableValueError("holds a `wkb` that is not well-known binary") from None
    if point in _PLACEHOLDER_POINTS:
        raise UnchangedValueError
    return None if point[0] != point[0] else point  # POINT EMPTY is written as NaNs


def _format_value(value: object) -> str:
    return repr(value)[:60]
