"""The options that read a row's other fields: --where, --delete-when, --timestamp, --window and --key-by."""

import math
import re

import click

from streamproc.cli.options import combine_options
from streamproc.column_names import parse_column_list
from streamproc.conditions import Condition, Scalar, parse_conditions
from streamproc.config import MODE_TRAITS
from streamproc.config_tables import parse_duration
from streamproc.errors import ConfigError
from streamproc.files.inference import SettingOverrides

_CONDITION_FORMS = "write FIELD=A,B for values, or FIELD=0..9, 'FIELD>=0' or 'FIELD<9' for numbers"
_COMPARISON = re.compile(r"\s*([^=<>!]*[^=<>!\s])\s*(==|!=|<>|<=|>=|=|<|>)\s*(.*?)\s*", re.DOTALL)
_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_SECOND_CONDITION = re.compile(r"(,|\s(and|or)\s|&|;)\s*[\w.]+\s*[=<>]", re.IGNORECASE)
_UNIT_NAMES = {
    "ms": "ms|milliseconds?",
    "s": "s|secs?|seconds?",
    "m": "m|mins?|minutes?",
    "h": "h|hrs?|hours?",
    "d": "d|days?",
}


def _parse_condition(text: str) -> tuple[str, Condition]:
    if not (match := _COMPARISON.fullmatch(text)) or not match[3]:
        raise click.BadParameter(f"{text!r} is not a condition; {_CONDITION_FORMS}")
    field, operator, operand = match.groups()
    if operator in ("!=", "<>"):
        raise click.BadParameter(f"{operator} is not supported; list the values to match, as in {field}=A,B")
    if _SECOND_CONDITION.search(re.sub(r'"[^"]*"', "", operand)):
        raise click.BadParameter(
            f"{text!r} holds several conditions; repeat the option for each, or put the value in double quotes"
        )
    if operator.startswith(("<", ">")):
        if not re.fullmatch(_NUMBER, operand):
            raise click.BadParameter(f"{operator} compares numbers such as 1500 or 0.5, not {operand!r}")
        name, direction = ("max", -1) if operator.startswith("<") else ("min", 1)
        bound = float(operand)
        return field, {name: bound if "=" in operator else math.nextafter(bound, direction * math.inf)}
    if (match := re.fullmatch(rf"({_NUMBER})?\s*\.\.\s*({_NUMBER})?", operand)) and any(match.groups()):
        bounds = zip(("min", "max"), match.groups(), strict=True)
        return field, {name: float(bound) for name, bound in bounds if bound}
    values = parse_column_list(re.sub(r"^\[(.*)\]$", r"\1", operand))
    return field, [_parse_value(re.sub(r"^'(.*)'$", r"\1", value)) for value in values if value]


def _parse_value(text: str) -> Scalar:
    """A number or boolean also matches its other spellings. Digits that it would change, as in 007, stay text."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"0|-?[1-9]\d{0,14}", text):
        return int(text)
    return float(text) if re.fullmatch(r"-?\d{1,9}\.\d{1,6}", text) and repr(float(text)) == text else text


def _parse_condition_options(
    _context: click.Context, option: click.Parameter, texts: tuple[str, ...]
) -> dict[str, Condition]:
    conditions: dict[str, Condition] = {}
    for field, condition in map(_parse_condition, texts):
        earlier = conditions.get(field)
        if isinstance(earlier, dict) and isinstance(condition, dict) and earlier.keys().isdisjoint(condition):
            condition = earlier | condition
        elif earlier is not None:
            raise click.BadParameter(f"{field} has two conditions; list its values once, as in {field}=A,B")
        conditions[field] = condition
    try:
        return parse_conditions(conditions, option.opts[0])
    except ConfigError as error:
        raise click.BadParameter(str(error)) from None


def _parse_window(_context: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    """Return the duration as a configuration spells it. A capital M is refused, since it may mean months."""
    if text is None:
        return None
    for unit, names in _UNIT_NAMES.items():
        if match := re.fullmatch(rf"\s*(\d+(?:\.\d+)?)\s*(?!M\b)(?i:{names})\s*", text):
            text = match[1] + unit
    try:
        parse_duration(text)
    except ConfigError:
        raise click.BadParameter(
            f"{text!r} is not a duration above zero; write one number and one unit, such as 30s, 90m, 1.5h or 7d"
        ) from None
    return text


def validate_window_options(overrides: SettingOverrides) -> None:
    """Raise `click.UsageError` if --window conflicts with --timestamp or --mode."""
    traits = MODE_TRAITS.get(overrides.mode or "")
    if not overrides.window and (overrides.timestamp or (traits and traits.has_expiry)):
        option = "--timestamp" if overrides.timestamp else "--mode window"
        raise click.UsageError(f"{option} needs the length of the window, such as --window 15m")
    if overrides.window and traits and not (traits.has_expiry or traits.requires_ids):
        raise click.UsageError("--mode events has no expiry; pass --mode window to count every row")


def validate_file_window_options(overrides: SettingOverrides) -> None:
    """Like `validate_window_options`, for rows that have no Kafka timestamp."""
    if overrides.window and not overrides.timestamp:
        raise click.UsageError("--window needs the time of each row; name its column with --timestamp")
    validate_window_options(overrides)


key_by_option = click.option(
    "--key-by", metavar="COLUMN", help="Each value of this column has a clustering of its own."
)
rule_flags = combine_options(
    click.option(
        "--where",
        metavar="FIELD=A,B",
        multiple=True,
        callback=_parse_condition_options,
        help="Use only rows with one of these values, or with a number in FIELD=MIN..MAX. May be repeated.",
    ),
    click.option(
        "--delete-when",
        metavar="FIELD=A,B",
        multiple=True,
        callback=_parse_condition_options,
        help="A row that matches is a deletion. May be repeated.",
    ),
)
# Fields of both `ReadOptions` and `SettingOverrides`, except that only the latter has `window`.
record_flags = combine_options(
    key_by_option,
    rule_flags,
    click.option("--timestamp", metavar="COLUMN", help="The event time of each row: ISO 8601 or Unix time."),
    click.option(
        "--window",
        metavar="DURATION",
        callback=_parse_window,
        help="The age at which a point expires, such as 15m. A file's window ends at its latest timestamp.",
    ),
)
