"""Validates the conditions in `where` and `delete_when`. `pipeline.events.rules` evaluates them."""

import math
from collections.abc import Iterator
from typing import Any

from streamproc.errors import ConfigError

type Scalar = str | int | float | bool
# The accepted values, or the inclusive bounds under "min" and "max".
type Condition = list[Scalar] | dict[str, int | float]

_BOUND_NAMES = {"min", "max"}
_CONDITION_FORMS = 'write a value, a list such as ["created", "accepted"], or { min = 0, max = 9 }'


def parse_conditions(table: dict[str, Any], setting: str) -> dict[str, Condition]:
    """Return the conditions in `table` by dotted path, in a canonical form for the fingerprint.

    Raises:
        ConfigError: A condition is invalid. The message names `setting`.
    """
    conditions: dict[str, Condition] = {}
    for path, value in _iterate_conditions(table, ""):
        if not path or path in conditions:
            raise ConfigError(
                f"{setting} has an empty or repeated field name, {path!r}; name each field once"
            )
        parse = _parse_bounds if isinstance(value, dict) else _parse_values
        conditions[path] = parse(value, f"the condition on `{path}` in {setting}")
    return dict(sorted(conditions.items()))


def _iterate_conditions(table: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """TOML parses an unquoted `order.status` as nested tables. Only a table with a bound is a condition."""
    for name, value in table.items():
        if isinstance(value, dict) and value and not value.keys() & _BOUND_NAMES:
            yield from _iterate_conditions(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _parse_bounds(bounds: dict[str, Any], location: str) -> Condition:
    if not bounds or bounds.keys() - _BOUND_NAMES:
        raise ConfigError(f"{location} has the keys {sorted(bounds)}; {_CONDITION_FORMS}")
    for name, bound in bounds.items():
        if type(bound) not in (int, float) or not abs(bound) < 1e308:
            raise ConfigError(f"{location} has {name} = {bound!r}, but a bound must be a finite number")
    if bounds.get("min", -math.inf) > bounds.get("max", math.inf):
        raise ConfigError(f"{location} matches nothing: min = {bounds['min']} exceeds max = {bounds['max']}")
    return {name: _normalize_number(bound) for name, bound in bounds.items()}


def _parse_values(value: Any, location: str) -> Condition:
    values = list(value) if isinstance(value, list | tuple | set) else [value]
    if not values:
        raise ConfigError(f"{location} is an empty list, which matches nothing; {_CONDITION_FORMS}")
    for item in values:
        if not isinstance(item, str) and not (isinstance(item, int | float) and abs(item) < 1e308):
            raise ConfigError(
                f"{location} holds {item!r}, which is not text, a finite number or a boolean; {_CONDITION_FORMS}"
            )
    by_representation = {repr(item): item for item in map(_normalize_number, values)}
    return [by_representation[text] for text in sorted(by_representation)]


def _normalize_number(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value
