"""Converts the values of a key, timestamp or rule field to text or to numbers.

A value converts as its text would, whatever the type of its column. Every format, and every batch of mixed types,
therefore gives the same result.
"""

from collections.abc import Sequence
from datetime import date
from decimal import Decimal
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamproc.batches import is_number, is_text

_NUMBER_PATTERN = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?$"
_ARROW_TYPES: list[tuple[set[type], pa.DataType]] = [
    ({str}, pa.large_string()),
    ({int}, pa.int64()),
    ({int, float}, pa.float64()),
    ({bool}, pa.bool_()),
]


def is_scalar_type(data_type: pa.DataType) -> bool:
    """Return whether the values of `data_type` have a text form. Other types convert to null."""
    types = pa.types
    return any(
        has_type(data_type)
        for has_type in (
            is_text,
            is_number,
            types.is_boolean,
            types.is_decimal,
            types.is_timestamp,
            types.is_date,
        )
    )


def build_field_column(values: Sequence[object]) -> pa.Array:
    """Convert deserialised values to one Arrow array. Lists, objects and bytes become null."""
    value_types = set(map(type, values)) - {type(None)}
    for python_types, arrow_type in _ARROW_TYPES:
        if value_types <= python_types:
            try:
                return pa.array(values, arrow_type)
            except pa.ArrowException, OverflowError, UnicodeError:
                break
    floats = pa.array([value if type(value) is float else None for value in values], pa.float64())
    return pc.coalesce(convert_to_text(floats), pa.array(map(_format_value, values), pa.large_string()))


def convert_to_text(column: pa.Array) -> pa.Array:
    """Return `column` as `large_string`. NaN is null, and the float 3.0 is "3"."""
    if pa.types.is_dictionary(column.type):
        return convert_to_text(column.dictionary).take(column.indices)
    if not is_scalar_type(column.type):
        return pa.nulls(len(column), pa.large_string())
    if pa.types.is_timestamp(column.type):
        column = column.cast(pa.timestamp(column.type.unit))  # UTC, which needs no time zone database
    text = column.cast(pa.large_string())
    if pa.types.is_floating(column.type):
        numbers = column.cast(pa.float64()).to_numpy(zero_copy_only=False)
        is_integer = (np.abs(numbers) < 2**63) & (numbers == np.floor(numbers))
        integers = pa.array(np.where(is_integer, numbers, 0).astype(np.int64), mask=~is_integer)
        text = pc.if_else(np.isnan(numbers), None, pc.coalesce(integers.cast(pa.large_string()), text))
    return text


def convert_to_numbers(column: pa.Array) -> np.ndarray:
    """Return `column` as (n,) float64, with NaN for null and for text that is not a decimal number."""
    # A float32 goes through its text, so that 0.1 equals the bound 0.1.
    if not pa.types.is_integer(column.type) and column.type != pa.float64():
        text = pc.ascii_trim_whitespace(convert_to_text(column))
        column = pc.if_else(pc.match_substring_regex(text, _NUMBER_PATTERN), text, None)
    numbers = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def _format_value(value: object) -> str | None:
    match value:
        case bool():
            return "true" if value else "false"
        case str():
            return value.encode(errors="replace").decode()  # MongoDB's JSON can hold a lone surrogate
        case int() | Decimal() | UUID():
            return str(value)
        case date():
            return value.isoformat()
        case {"seconds": int(seconds), **rest} if type(nanos := rest.get("nanos", 0)) is int:
            return f"{seconds}.{nanos:09}"  # Protobuf's Timestamp, and Java's Instant
    return None
