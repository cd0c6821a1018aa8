"""Parses event times: ISO 8601 text, Unix time in any of its usual units, and Arrow's temporal types."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa

from streamproc.batches import NO_TIMESTAMP, is_number
from streamproc.pipeline.events.field_values import convert_to_numbers, convert_to_text

_MAX_TIMESTAMP = 253_402_300_799_999  # the end of the year 9999, in milliseconds
# Unix time below each limit is in seconds, milliseconds or microseconds, and otherwise in nanoseconds. This
# identifies the unit of any time from 1973-03-03 to the year 5138.
_UNIT_LIMITS = np.array([1e11, 1e14, 1e17])
_MICROSECONDS_PER_UNIT = np.array([1e6, 1e3, 1.0, 1e-3])
# Numbers within these pairs of bounds are dates of the years 1970 to 2099 without separators, such as 20270108 or
# 20270108100000. As Unix time they would silently be in the 1970s or after 2500.
_COMPACT_DATE_BOUNDS = np.array(
    [year * 10**digits for digits in (4, 8, 10, 13) for year in (1970, 2100)], float
)
_EPOCH, _MILLISECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(milliseconds=1)
_MAX_TEXT_LENGTH = 100
# Java's "+01:00[Europe/Berlin]", Go's " +0100 CET", Ruby's " +0100" and BigQuery's " UTC".
_ZONE_SUFFIX = re.compile(r" ?(Z|[+-]\d\d:?\d\d)(?:\[[^\]]+\]| [A-Z]{2,5})?$| ?(?:UTC|GMT)$")
_ARROW_TIME_TYPES = (pa.timestamp("ns", "UTC"), pa.timestamp("ns"))


def parse_timestamps(column: pa.Array) -> np.ndarray:
    """Return `column` as (n,) int64 Unix milliseconds, rounded down. A time without a zone is in UTC.

    A value that is null, unreadable or outside the years 1970 to 9999 gives `NO_TIMESTAMP`.
    """
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        milliseconds = _convert_temporal(column)
    elif is_number(column.type):
        milliseconds = _convert_unix_times(convert_to_numbers(column))
    else:
        milliseconds = _parse_text(convert_to_text(column))
    return np.where((milliseconds >= 0) & (milliseconds <= _MAX_TIMESTAMP), milliseconds, NO_TIMESTAMP)


def describe_invalid_timestamp(field: str, text: str | None) -> str:
    """Return the reason to reject an event whose timestamp `field` holds `text`."""
    problem = (
        "has no value"
        if text is None
        else f"holds {text[:60]!r}, which is ambiguous or no time from 1970 to 9999"
    )
    return f"the timestamp `{field}` {problem}; write ISO 8601 such as 2027-01-08T10:00:00Z, or Unix time"


def _convert_temporal(column: pa.Array) -> np.ndarray:
    return column.cast(pa.timestamp("ms"), safe=False).cast(pa.int64()).fill_null(NO_TIMESTAMP).to_numpy()


def _convert_unix_times(numbers: np.ndarray) -> np.ndarray:
    is_valid = (
        (numbers >= 0) & (numbers < 2**63) & (_COMPACT_DATE_BOUNDS.searchsorted(numbers, "right") % 2 == 0)
    )
    numbers = np.where(is_valid, numbers, 0)
    # Rounding to microseconds first keeps 1.001 s, which is slightly less as a float, at 1,001 ms.
    microseconds = np.rint(numbers * _MICROSECONDS_PER_UNIT[_UNIT_LIMITS.searchsorted(numbers, "right")])
    return np.where(is_valid, microseconds.astype(np.int64) // 1000, NO_TIMESTAMP)


def _parse_text(text: pa.Array) -> np.ndarray:
    # Arrow parses a column only if all its values have a zone or none has, and fails slowly, so try a sample first.
    for time_type in _ARROW_TIME_TYPES:
        with suppress(pa.ArrowInvalid):
            text[:8].cast(time_type)
            nanoseconds = text.cast(time_type).cast(pa.int64()).fill_null(-1).to_numpy()
            return nanoseconds // 1_000_000
    numbers = convert_to_numbers(text)
    milliseconds = _convert_unix_times(numbers)
    rows = np.flatnonzero(np.isnan(numbers) & np.asarray(text.is_valid()))
    milliseconds[rows] = list(map(_parse_iso_8601, text.take(rows).to_pylist()))
    return milliseconds


def _parse_iso_8601(text: str) -> int:
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        if len(text) > _MAX_TEXT_LENGTH:
            return NO_TIMESTAMP
        try:
            time = datetime.fromisoformat(
                _ZONE_SUFFIX.sub(lambda match: match[1] or "Z", text.strip().upper())
            )
        except ValueError:
            return NO_TIMESTAMP
    return ((time if time.tzinfo else time.replace(tzinfo=UTC)) - _EPOCH) // _MILLISECOND
