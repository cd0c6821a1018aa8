"""Settings from environment variables: `every` under [clustering] is STREAMPROC_CLUSTERING_EVERY."""

import difflib
import re
from collections.abc import Iterator, Mapping
from typing import Any, cast

import msgspec
from msgspec import inspect

from streamproc.errors import ConfigError

PREFIX = "STREAMPROC_"
_KAFKA = PREFIX + "KAFKA_"
# Tables of another library's properties, whose names are not known here.
_PROPERTIES = ("kafka", "schema_registry")
# Kubernetes sets variables like these for every Service, and one may be called streamproc or streamproc-kafka.
_SERVICE_LINK = re.compile(r"_SERVICE_(HOST|PORT(_\w+)?)=|_PORT_\d+_(TCP|UDP)|_PORT=(tcp|udp)://")
_SCALARS: dict[type, tuple[type, str]] = {
    inspect.IntType: (int, "a whole number"),
    inspect.FloatType: (float, "a number"),
    inspect.BoolType: (bool, "true or false"),
}


def read_overrides(
    schema: type[msgspec.Struct], environ: Mapping[str, str]
) -> dict[str, tuple[tuple[str, ...], Any]]:
    """Map each variable in `environ` that names a setting to the setting's path in `schema` and its value.

    An empty variable counts as unset.

    Raises:
        ConfigError: A value has the wrong type, or a variable's name is a near miss of a setting's.
    """
    root = cast(inspect.StructType, inspect.type_info(schema))
    known = {
        PREFIX + "_".join(path).upper(): (path, field_type) for path, field_type in _iterate_settings(root)
    }
    overrides: dict[str, tuple[tuple[str, ...], Any]] = {}
    for name, text in sorted(environ.items()):
        if not name.startswith(PREFIX) or not text or _SERVICE_LINK.search(f"{name}={text}"):
            continue
        if table := next((each for each in _PROPERTIES if name.startswith(f"{PREFIX}{each.upper()}_")), None):
            words = name.removeprefix(f"{PREFIX}{table.upper()}_").lower().split("__")
            # A secret that was made from a file ends in that file's line break.
            overrides[name] = (table, "_".join(word.replace("_", ".") for word in words)), text.rstrip("\r\n")
        elif name in known:
            path, field_type = known[name]
            overrides[name] = path, _parse_value(name, text.strip(), field_type)
        elif suggestion := _suggest_variable(name, list(known)):
            raise ConfigError(f"the environment variable {name} is not a setting; did you mean {suggestion}?")
    return overrides


def _suggest_variable(name: str, known: list[str]) -> str | None:
    """Return the variable that `name` probably misspells, or None for one like STREAMPROC_VERSION."""
    suffixes = [each.removeprefix(PREFIX) for each in [*known, _KAFKA + "BOOTSTRAP_SERVERS"]]
    suffix = name.removeprefix(PREFIX).upper()
    matches = [each for each in suffixes if each.partition("_")[2] == suffix]
    matches += difflib.get_close_matches(suffix, suffixes, n=1, cutoff=0.8)
    return PREFIX + matches[0] if matches else None


def _iterate_settings(
    table: inspect.StructType, path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], inspect.Type]]:
    for field in table.fields:
        field_type = field.type
        if isinstance(field_type, inspect.UnionType):
            member_types = tuple(each for each in field_type.types if not isinstance(each, inspect.NoneType))
            field_type = member_types[0] if len(member_types) == 1 else inspect.UnionType(member_types)
        if isinstance(field_type, inspect.StructType):
            yield from _iterate_settings(field_type, (*path, field.encode_name))
        elif field.encode_name not in _PROPERTIES:
            yield (*path, field.encode_name), field_type


def _parse_value(name: str, text: str, field_type: inspect.Type) -> Any:
    if isinstance(field_type, inspect.DictType):
        try:
            return msgspec.json.decode(text, type=dict)
        except msgspec.DecodeError:
            raise ConfigError(
                f'the environment variable {name} must be a JSON object like {{"status": "open"}}, not {text!r}'
            ) from None
    literals: list[Any] = []
    if isinstance(field_type, inspect.UnionType):  # such as a number or "auto"
        literals = [
            word for each in field_type.types if isinstance(each, inspect.LiteralType) for word in each.values
        ]
        if text.lower() in ("true", "false") and inspect.BoolType() in field_type.types:
            return text.lower() == "true"
        field_type = next(each for each in field_type.types if not isinstance(each, inspect.LiteralType))
    if text in literals:
        return text
    scalar_type, expected = _SCALARS.get(type(field_type), (str, "a list like a,b"))
    expected = " or ".join([expected, *literals])
    try:
        if isinstance(field_type, inspect.VarTupleType):
            if text.startswith("["):
                return msgspec.json.decode(text)
            return [_parse_value(name, item.strip(), field_type.item_type) for item in text.split(",")]
        return msgspec.convert(text, scalar_type, strict=False)
    except msgspec.DecodeError:
        raise ConfigError(f"the environment variable {name} must be {expected}, not {text!r}") from None
