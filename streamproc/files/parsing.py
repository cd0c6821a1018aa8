"""Numbers in the formats that people write: 1,234.5 and 1.234,5, −3 and (3), $7, 39 mm and 33°26'S."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from sketches.geography import is_latitude_first

MISSING_MARKERS = {"", "-", "–", "—", "?", ".", "..", "na", "n/a", "nan", "null", "none", "<na>", "\\n"}
MISSING_MARKERS |= {"#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
_CURRENCIES = r"(?:US|[ACR])?\$|[€£¥₹₩₽₺]|kr|zł|Kč|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|BRL|SEK|NOK|DKK|PLN"
UNITS = rf"{_CURRENCIES}|%|°[CF]?|[mck]?m[23]?|[mk]?g|m?[lL]|lbs?|ft|mi|m?s|min|h|kWh?|km/h|m/s|mph"
_NUMBER = re.compile(
    rf"(?P<sign>[-+(]?)(?P<currency>{_CURRENCIES}|) ?(?P<inner>[-(]?)"
    rf"(?P<digits>[.,]?\d(?:[\d.,' ]*[\d.,])?)(?P<exponent>[eE][-+]?\d+)?"
    rf" ?(?P<unit>{UNITS})?(?P<end>[-)]?)",
    re.ASCII,
)
_PLAIN_NUMBER = re.compile(r"-?\d+(\.(?:\d\d?|\d{4,}))?", re.ASCII)  # three decimals might be thousands
_INFINITY = re.compile(r"[-+]?inf(inity)?", re.IGNORECASE)
_IP_ADDRESS = re.compile(r"\d+(\.\d+){3}")
_ANGLE = re.compile(
    r"(?P<prefix>[-NSEW]?) ?(?P<degrees>\d{1,3}(?:[.,]\d+)?)"
    r"(?:(?: ?[°º˚:] ?| )(?:(?P<minutes>[0-5]?\d(?:[.,]\d+)?)"
    r"""(?:(?: ?['′:] ?| )(?:(?P<seconds>[0-5]?\d(?:[.,]\d+)?) ?(?:["″”]|'')?)?)?)?)? ?(?P<suffix>[NSEW]?)""",
    re.ASCII,
)
_MAX_NUMBER_LENGTH = 400
# Bytes that are not UTF-8 arrive as surrogates. These are the ones that Windows-1252 and Latin-1 put in numbers.
_TYPOGRAPHY = str.maketrans("−–’\udc80\udca3\udca5\udcb0\udca0\udc96\udc92", "--'€£¥° -'")
# Valid digit grouping, by decimal mark. Commas may also group digits in twos, as in India.
_DIGIT_PATTERNS = {
    ".": re.compile(r"(\d*|[1-9]\d{0,2}(([,' ])\d{3})(\3\d{3})*|[1-9]\d?(,\d\d)+,\d{3})(\.\d*)?"),
    ",": re.compile(r"(\d*|[1-9]\d{0,2}(([.' ])\d{3})(\3\d{3})*)(,\d*)?"),
}


class ParsedNumber(NamedTuple):
    """A number's value under each decimal mark that its digits allow, and its unit."""

    values: dict[str, float]
    unit: str


class NumberFormat(NamedTuple):
    """The format of one column. `decimal` is None if the sample does not determine the decimal mark.

    `hemispheres` is "NS" for a latitude column, "EW" for a longitude column, and otherwise empty.
    """

    decimal: str | None = "."
    unit: str = ""
    hemispheres: str = ""


def is_missing(value: object) -> bool:
    """Return whether `value` is None or one of `MISSING_MARKERS`."""
    return value is None or (isinstance(value, str) and value.strip().lower() in MISSING_MARKERS)


def is_number(value: object) -> bool:
    """Return whether `value` is a number, or text that spells one under either decimal mark."""
    if isinstance(value, str):
        return _match_number(value) is not None and not _IP_ADDRESS.fullmatch(value.strip())
    return type(value) in (int, float)


def is_numeric_column(values: Sequence[object], name: str = "") -> bool:
    """Return whether most `values` are numbers, or angles if `name` denotes a longitude or latitude.

    A majority suffices, so that one invalid cell is reported with its line instead of excluding the column.
    """
    values = values[:: len(values) // 100 + 1]
    others = [value for value in values if not is_number(value)]
    if others and get_hemispheres(name):
        others = [value for value in others if not _match_angle(value)]
    return 2 * len(others) <= len(values)


def get_hemispheres(name: str) -> str:
    """Return the hemisphere letters, positive first, that a column called `name` may contain."""
    return "NS" if is_latitude_first((name, "")) else "EW" if is_latitude_first(("", name)) else ""


def infer_number_formats(
    names: Sequence[str], samples: Mapping[int, Sequence[object]], decimal: str | None
) -> dict[int, NumberFormat]:
    """Return the format of each column in `samples`, which maps indices into `names` to sampled values.

    If `decimal` is None, the numbers that are valid under only one decimal mark decide it for all columns.
    """
    step = sum(map(len, samples.values())) // 20_000 + 1
    numbers = {index: _match_numbers(values[::step]) for index, values in samples.items()}
    mark_counts = Counter(mark for column in numbers.values() for number in column for mark in number.values)
    if decimal is None and mark_counts["."] != mark_counts[","]:
        decimal = max(mark_counts, key=mark_counts.__getitem__)
    formats = {}
    for index, column in numbers.items():
        units = Counter(number.unit for number in column).most_common(1)
        formats[index] = NumberFormat(decimal, units[0][0] if units else "", get_hemispheres(names[index]))
    return formats


def parse_number(value: object, number_format: NumberFormat) -> float:
    """Convert one cell to a float, or to NaN if it is missing.

    Raises:
        ValueError: If `value` does not fit `number_format`. The message is a predicate whose subject is the value.
    """
    if isinstance(value, int | float) and not isinstance(value, bool):
        return math.inf if abs(value) > 1e308 else float(value)
    if is_missing(value):
        return math.nan
    number = _match_number(value) if isinstance(value, str) else None
    if number is None and number_format.hemispheres and (angle := _match_angle(value)):
        return _convert_angle(angle, number_format.hemispheres)
    mark = number_format.decimal or "."
    if number is None or mark not in number.values:
        hint = f", or pass --decimal '{next(iter(number.values))}'" if number else ""
        raise ValueError(f"is not a number; write it like -1234{mark}5{hint}")
    # Among percentages, a value without a unit is ambiguous: 0.05 may mean 5%.
    if number.unit != number_format.unit and (
        number.unit or (number_format.unit == "%" and number.values[mark])
    ):
        raise ValueError("has another unit than the values above it; convert it")
    if number_format.decimal is None and "," in str(value) and len(set(number.values.values())) > 1:
        raise ValueError("has a comma that could mark decimals or thousands; pass --decimal ',' or '.'")
    return number.values[mark]


def _match_number(text: str) -> ParsedNumber | None:
    if plain := _PLAIN_NUMBER.fullmatch(text):
        return ParsedNumber(dict.fromkeys("." if plain[1] else ".,", float(text)), "")
    text = (text if text.isascii() else unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY)).strip()
    if len(text) > _MAX_NUMBER_LENGTH:
        return None
    if not (match := _NUMBER.fullmatch(text)):
        return ParsedNumber(dict.fromkeys(".,", float(text)), "") if _INFINITY.fullmatch(text) else None
    signs = match["sign"] + match["inner"] + match["end"]
    if signs not in ("", "+", "-", "()"):
        return None
    values = {}
    for mark, pattern in _DIGIT_PATTERNS.items():
        if pattern.fullmatch(match["digits"]):
            digits = re.sub(rf"[^\d{mark}]", "", match["digits"]).replace(",", ".")
            values[mark] = float(("-" if signs in ("-", "()") else "") + digits + (match["exponent"] or ""))
    return ParsedNumber(values, match["currency"] + (match["unit"] or "")) if values else None


def _match_numbers(values: Iterable[object]) -> list[ParsedNumber]:
    return [number for value in values if isinstance(value, str) and (number := _match_number(value))]


def _match_angle(value: object) -> re.Match[str] | None:
    if not isinstance(value, str) or len(value) > _MAX_NUMBER_LENGTH:
        return None
    match = _ANGLE.fullmatch(value.translate(_TYPOGRAPHY).strip().upper())
    return match if match and not (match["prefix"] and match["suffix"]) else None


def _convert_angle(angle: re.Match[str], hemispheres: str) -> float:
    """Return signed decimal degrees. Raises ValueError for a hemisphere letter of the other axis."""
    sign = angle["prefix"] or angle["suffix"]
    if sign.isalpha() and sign not in hemispheres:
        raise ValueError(
            f"has the hemisphere {sign}, where {' or '.join(hemispheres)} is expected; correct it"
        )
    degrees, minutes, seconds = (
        float((angle[part] or "0").replace(",", ".")) for part in ("degrees", "minutes", "seconds")
    )
    return (degrees + minutes / 60 + seconds / 3600) * (-1 if sign in ("-", hemispheres[1]) else 1)
