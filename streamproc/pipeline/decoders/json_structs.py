"""Generates the msgspec structs that parse JSON records, for fields at the top level and at dotted paths.

A dotted path names either a field in nested objects or a top-level field with dots in its name. There is a struct
type for each case. Both have the same attributes, so one getter reads the records of either.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Annotated, Any

import msgspec
from msgspec.structs import force_setattr

# By field path: the arguments of a `msgspec.defstruct` field, which are attribute, type and optional default.
type FieldSpecs = dict[str, tuple[Any, ...]]

PARSE_ERRORS = (ValueError, TypeError, RecursionError, OverflowError)
_UNSATISFIABLE: Any = Annotated[str, msgspec.Meta(min_length=1, max_length=0)]


@lru_cache(maxsize=8192)
def escape_name(path: str) -> str:
    """Percent-encode the characters that JSON escapes, which msgspec does not accept in a field name."""
    return re.sub(r'["\\\x00-\x1f]', lambda match: f"%{ord(match[0]):02X}", path)


def list_parents(paths: Iterable[str]) -> list[str]:
    """Return the paths of the objects that contain `paths`. Each precedes those inside it."""
    return list(dict.fromkeys(parent for path in paths if "." in path for parent in _iterate_parents(path)))


def supports_typed_parsing(fields: FieldSpecs) -> bool:
    """Return whether the structs can parse JSON text: no path needs escaping, and none is inside another."""
    return all(escape_name(path) == path for path in fields) and fields.keys().isdisjoint(
        list_parents(fields)
    )


def define_flat_struct(fields: FieldSpecs) -> Any:
    """Return a struct type with a top-level field for each path. A record with an object on a path is invalid."""
    parents = list_parents(fields)
    aliases = {_name_child(parent.rpartition(".")[2]): property(lambda self: self) for parent in parents}
    return _define_struct(_forbid_fields(fields, parents), aliases)


def define_nested_struct(fields: FieldSpecs, *, allows_null_objects: bool = False) -> Any:
    """Return a struct type with a nested struct for each object on a path. A dotted field name is invalid.

    With `allows_null_objects`, pass the parsed records to `replace_null_objects` before reading them.
    """
    own_fields = {path: field for path, field in fields.items() if "." not in path}
    children: dict[str, FieldSpecs] = {}
    for path, field in fields.items():
        name, dot, inner_path = path.partition(".")
        if dot:
            children.setdefault(name, {})[inner_path] = field
    defaults = {}
    for name, child_fields in children.items():
        attribute = _name_child(name)
        child_type = define_nested_struct(child_fields, allows_null_objects=allows_null_objects)
        own_fields[name] = (attribute, child_type)
        if all(len(field) == 3 for field in child_fields.values()):
            defaults[attribute] = child_type()
            optional_type = child_type | None if allows_null_objects else child_type
            own_fields[name] = (attribute, optional_type, defaults[attribute])
    return _define_struct(
        _forbid_fields(own_fields, [*fields, *list_parents(fields)]), {"defaults": defaults}
    )


def compile_getter(fields: FieldSpecs, *paths: str) -> Callable[[Any], Any]:
    """Return a function that reads the field at one path from a record, or a tuple of those at several."""
    return attrgetter(
        *(".".join([*map(_name_child, path.split(".")[:-1]), fields[path][0]]) for path in paths)
    )


def replace_null_objects(records: list[Any], parents: list[str]) -> None:
    """Replace each null object at one of `parents` by the struct of defaults that an absent object gives."""
    for parent in parents:
        *owner_path, attribute = map(_name_child, parent.split("."))
        owners = list(map(attrgetter(".".join(owner_path)), records)) if owner_path else records
        if not all(map(attrgetter(attribute), owners)):
            for owner in owners:
                if getattr(owner, attribute) is None:
                    force_setattr(owner, attribute, owner.defaults[attribute])


def decode_values(decode: Callable[[Any], Any], values: Sequence[object]) -> tuple[list[Any], list[int]]:
    """Return `decode` of each value, and the indices of those for which it raised. Their result is None."""
    records: list[Any] = []
    failed_indices: list[int] = []
    pending = map(decode, values)
    while True:
        try:
            # After an error, `extend` keeps the earlier records and `pending` resumes at the next value.
            records.extend(pending)
            return records, failed_indices
        except PARSE_ERRORS:
            failed_indices.append(len(records))
            records.append(None)


def _define_struct(fields: FieldSpecs, namespace: dict[str, Any]) -> Any:
    names = {field[0]: escape_name(path) for path, field in fields.items()}
    required_first = sorted(fields.values(), key=len)
    return msgspec.defstruct(
        "Record", required_first, namespace=namespace, rename=names, frozen=True, gc=False
    )


def _forbid_fields(fields: FieldSpecs, names: list[str]) -> FieldSpecs:
    """Return `fields`, and for each other of `names` a field whose presence fails validation."""
    forbidden = [name for name in dict.fromkeys(names) if name not in fields]
    return fields | {
        name: (f"forbidden{index}", _UNSATISFIABLE, None) for index, name in enumerate(forbidden)
    }


def _name_child(name: str) -> str:
    return f"object_{name.encode().hex()}"


def _iterate_parents(path: str) -> Iterator[str]:
    return (path[: match.start()] for match in re.finditer(r"\.", path))
