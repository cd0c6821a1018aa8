"""Detection of numeric columns that are not measurements: ids, codes, dates, row numbers and metadata."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date

from sketches.geography import split_words

_ID_NAME = re.compile(r"(^|[_ .-])(id|Id|ID)$|[a-z]I[dD]$")
# Columns that change feeds and data loaders add, such as _commit_version and __lsn.
_METADATA_NAME = re.compile(
    r"(.+\.)?(__[a-z]|_(commit|change|hoodie|airbyte|fivetran|sdc|dlt|metadata|row|version|seq|ts\b))",
    re.IGNORECASE,
)
_AXIS_NAME = re.compile(r"[a-z]\d*|.*(easting|northing).*|.*[_ .][xyz]|[xyz][_ .].*", re.IGNORECASE)

# The remaining patterns match a name's lower-case words, joined by spaces.
_ID_WORDS = re.compile(
    r"id( .+)?|.+ id|(row |unnamed |original )?(index|idx)|(.+ )?(key|pk|fk|sk|uid|oid|fid|gid|guid|sno|rownum)"
    r"|(object|geo|geoname|osm|loc|obj|node|site|event|movie|emp|cust|trip|house|hh)id"
    r"|(?!.*\bof\b).+ (no|nr|nbr|number)"
    r"|(.+ )?(account|case|client|customer|device|employee|invoice|item|member|order|patient|product|record|row"
    r"|serial|session|station|store|ticket|transaction|user) ?(id|key|no|nr|num|number)"
)
_QUANTITY_WORDS = re.compile(
    r"(.+ )?(atomic|mass|mach|reynolds|wave|copy|octane|total|mean|average) number|(is|has) .+"
)
_CODE_WORDS = re.compile(r"(?!.*\bof\b)(.+ )?(code|cd)|(state|county|tract|place)(fp|ce)")
# These also name flags and counts, such as has_phone, so their values must be large as well.
_LARGE_CODE_WORDS = re.compile(
    r"(.+ )?((zip|post|postal|area|fips|pin)code|zip|plz|(tele)?phone|fax|sku|ean|upc|isbn|ssn|fips|naics|tract|bbl"
    r"|barcode|imei)"
)
_DATE_WORDS = re.compile(r"(.+ )?(date|datetime|datum|fecha|dob|timestamp)( .+)?|day")
_EVENT_WORDS = (
    "pickup|dropoff|start(ed)?|end(ed)?|begin|arriv(al|ed)|depart(ure|ed)|created|updated|modified|opened|closed"
    "|born|birthday|issued|due|expir(y|es|ed)|joined|hired|shipped|delivered|ordered|posted|published|since|until|when|dt"
)
_EVENT_TIME_WORDS = re.compile(rf"(.+ )?({_EVENT_WORDS})( (time|at|on|day))?|time|.+ (at|on)")
_TIME_WORDS = re.compile(r"(.+ )?(day|time|ts|epoch|at|created|updated|utc|unix)( .+)?")
_PERIOD_WORDS = re.compile(r"(.+ )?(month|period|yearmonth|yyyymm|ym)")

# Spreadsheets store a date as a count of days since 1900.
_SERIAL_DATE_RANGE = (1e4, 6e4)  # 1927 to 2064
_RECENT_SERIAL_DATE_RANGE = (25_569, 54_789)  # 1970 to 2050
_UNIX_TIME_RANGES = [(1e9 * 1000**power, 2.2e9 * 1000**power) for power in range(4)]  # 2001 to 2039, s to ns
_COMPACT_DATE = re.compile(r"((?:19|20)\d\d)(\d\d)(\d\d)(?:(?:[01]\d|2[0-3])(?:[0-5]\d){0,2})?")
_COMPACT_MONTH = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])")
_MIN_PATTERN_ROWS = 10  # fewer values can follow a pattern by accident
_MIN_ID_DIGITS = 8


def classify_non_coordinate(name: str, samples: Sequence[object]) -> str | None:
    """Return why the column `name`, with the values `samples`, is not a coordinate. None if it may be one."""
    if _ID_NAME.search(name):
        return "named like an id"
    if _METADATA_NAME.match(name):
        return "metadata"
    words = " ".join(split_words(name))
    if not words or not (values := _parse_floats(samples)):
        return None
    is_integral = all(value.is_integer() for value in values)
    if is_integral and not _QUANTITY_WORDS.fullmatch(words):
        if _ID_WORDS.fullmatch(words):
            return "named like an id"
        is_large = sorted(values)[len(values) // 2] >= 200
        if _CODE_WORDS.fullmatch(words) or (is_large and _LARGE_CODE_WORDS.fullmatch(words)):
            return "named like a code"
    if _AXIS_NAME.fullmatch(name) and not _DATE_WORDS.fullmatch(words):
        return None
    if is_integral and _is_zero_padded(samples):
        return "zero-padded codes"
    return "dates" if _is_date_column(words, values, is_integral) else None


def describe_ambiguous_column(name: str, samples: Sequence[object]) -> str | None:
    """Return what else a column could be, if its values suggest an id or a time and its `name` does not."""
    if name.isdecimal() or _AXIS_NAME.fullmatch(name):
        return None
    values = _parse_floats(samples)
    if len(set(values)) < _MIN_PATTERN_ROWS or not all(value.is_integer() for value in values):
        return None
    if _is_within(values, _UNIX_TIME_RANGES):
        return "Unix time"
    digit_counts = {len(f"{value:.0f}") for value in values}
    is_unique = len(set(values)) == len(values)
    return "an id" if is_unique and len(digit_counts) == 1 and min(digit_counts) >= _MIN_ID_DIGITS else None


def is_serial_date_column(samples: Sequence[object]) -> bool:
    """Return whether all `samples` are in the range of a spreadsheet's day counts for recent dates."""
    values = _parse_floats(samples)
    return bool(values) and _is_within(values, [_RECENT_SERIAL_DATE_RANGE])


def is_consecutive(samples: Sequence[object]) -> bool:
    """Return whether `samples` are consecutive ascending integers, as row numbers are."""
    first = _parse_floats(samples[:2])
    if (
        len(samples) < _MIN_PATTERN_ROWS
        or len(first) < 2
        or not first[0].is_integer()
        or first[1] != first[0] + 1
    ):
        return False
    return _parse_floats(samples) == [first[0] + offset for offset in range(len(samples))]


def is_id_name(name: str) -> bool:
    """Return whether `name` denotes an id, as order_id, courier.id and userId do."""
    return _ID_NAME.search(name) is not None


def is_axis_name(name: str) -> bool:
    """Return whether `name` denotes an axis, as x, x1, pos_y and easting do."""
    return _AXIS_NAME.fullmatch(name) is not None


def _is_date_column(words: str, values: list[float], is_integral: bool) -> bool:
    is_date, is_event = _DATE_WORDS.fullmatch(words), _EVENT_TIME_WORDS.fullmatch(words)
    is_time = is_date or is_event or _TIME_WORDS.fullmatch(words)
    if is_integral and (is_time or len(set(values)) > 2) and all(map(_is_compact_date, values)):
        return True
    may_be_month = is_integral and (is_date or _PERIOD_WORDS.fullmatch(words))
    if may_be_month and all(_COMPACT_MONTH.fullmatch(f"{value:.0f}") for value in values):
        return True
    ranges = [*_UNIX_TIME_RANGES, (19000101, 21001231)] if is_time else []
    ranges += [_SERIAL_DATE_RANGE] if is_date else [_RECENT_SERIAL_DATE_RANGE] if is_event else []
    return _is_within(values, ranges)


def _is_compact_date(value: float) -> bool:
    """Return whether `value` is a valid date in the form YYYYMMDD, with an optional time of day."""
    if match := _COMPACT_DATE.fullmatch(f"{value:.0f}"):
        with suppress(ValueError):
            return bool(date(*map(int, match.groups())))
    return False


def _is_zero_padded(samples: Sequence[object]) -> bool:
    """Return whether `samples` are digit strings of one length, at least 4, of which some start with 0."""
    texts = [value.strip() for value in samples if isinstance(value, str)]
    lengths = set(map(len, texts))
    is_fixed_width = len(lengths) == 1 and min(lengths) >= 4 and all(map(str.isdecimal, texts))
    return is_fixed_width and any(text.startswith("0") for text in texts)


def _is_within(values: list[float], ranges: Sequence[tuple[float, float]]) -> bool:
    return any(low <= min(values) and max(values) <= high for low, high in ranges)


def _parse_floats(samples: Sequence[object]) -> list[float]:
    values = []
    for value in samples:
        try:
            if isinstance(value, str | int | float):
                values.append(float(value.replace(",", ".") if isinstance(value, str) else value))
        except ValueError, OverflowError:
            continue
    return values
