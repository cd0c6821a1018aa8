"""JSON Schemas (draft 2020-12) for the records on a stream's topics. `streamproc schema NAME` prints one.

An event's fields depend on the configuration, so its schema is built here. The others come from `protocol`.
"""

from typing import Any

import msgspec

from sketches.limits import MAX_KEY_BYTES
from streamproc import protocol
from streamproc.config import MODE_TRAITS, Config
from streamproc.config_tables import PointSettings
from streamproc.errors import UserError

type JsonSchema = dict[str, Any]

DIALECT = "https://json-schema.org/draft/2020-12/schema"
_RECORD_TYPES: dict[str, tuple[type, ...]] = {
    "query": (protocol.Query,),
    "answer": (protocol.Answer, protocol.Refusal),
    "clustering": (protocol.Clustering,),
    "rejected": (protocol.Rejected,),
    "label": (protocol.Label,),
}
NAMES = ("event", *_RECORD_TYPES)

_LABEL = {"type": ["integer", "string", "null"]}
_KEY = {"type": ["integer", "string"], "maxLength": MAX_KEY_BYTES}
_TIMESTAMP = {"description": "ISO 8601, or Unix time", "type": ["string", "number"], "minimum": 0}
_WEIGHT = {"type": "number", "minimum": 0}


def schema(name: str, config: Config | None = None) -> JsonSchema:
    """Return the JSON Schema of the record `name`, which is one of `NAMES`.

    With a `config`, the schema of an event has that stream's fields, dimension and operations.

    Raises:
        UserError: `name` is unknown, or it is "event" and the stream reads Debezium's records.
    """
    if name == "event":
        return {"$schema": DIALECT, "title": "Event", **_build_event_schema(config)}
    if name not in _RECORD_TYPES:
        raise UserError(f"there is no record called {name!r}; choose from {', '.join(NAMES)}")
    roots, definitions = msgspec.json.schema_components(_RECORD_TYPES[name])
    root = roots[0] if len(roots) == 1 else {"oneOf": list(roots)}
    return {"$schema": DIALECT, "title": name.title(), **root, "$defs": definitions}


def _build_event_schema(config: Config | None) -> JsonSchema:
    if config is not None and config.records.format != "events":
        raise UserError("this stream reads Debezium's records, whose schema is that of their table")
    settings = config.points if config else None
    traits, id_field = (config.mode_traits, config.records.id) if config else (MODE_TRAITS["events"], "id")
    operations = traits.allowed_operations
    coordinate_rules = _build_coordinate_rules(settings)
    rules = list(coordinate_rules)
    if settings and settings.weight:
        rules.append(_build_field_rule(settings.weight, _WEIGHT))
    if settings and settings.group:
        rules.append(_build_field_rule(settings.group, _LABEL, required=False))
    if config and config.key_by:
        rules.append(_build_field_rule(config.key_by, _KEY))
    if config and config.records.timestamp:
        rules.append(_build_field_rule(config.records.timestamp, _TIMESTAMP))
    if config and config.records.has_rules:
        # Whether a record needs a point depends on the rules and on earlier records, so no field is required.
        rules = _build_optional_coordinate_rules(settings)
        return {"type": "object", "allOf": [_build_field_rule(id_field, _LABEL, required=False), *rules]}

    if traits.requires_ids:
        rules = [
            {"if": _build_operation_rule("delete"), "else": {"allOf": rules}},
            *_build_optional_coordinate_rules(settings),
        ]
    else:
        if "update" in operations:
            old: JsonSchema = {"type": "object", "allOf": coordinate_rules}
            if not (settings and settings.columns):
                vector = _build_vector_schema(settings)
                old = (
                    {"anyOf": [vector, old]}
                    if settings and (settings.weight or settings.group or traits.is_keyed)
                    else vector
                )
            rules.append({"if": _build_operation_rule("update"), "then": _build_field_rule("old", old)})
        has_old = _build_field_rule("old", {"not": {"type": "null"}})
        rules.append({"if": has_old, "then": _build_operation_rule(*operations)})  # `old` requires an `op`
    operation_schema = {
        "description": f"{', '.join(operations)}; insert if absent",
        "type": ["string", "null"],
        "pattern": _build_pattern(*operations, ""),
    }
    return {
        "type": "object",
        "properties": {"op": operation_schema},
        "allOf": [_build_field_rule(id_field, _LABEL, required=False), *rules],
    }


def _build_vector_schema(settings: PointSettings | None) -> JsonSchema:
    length = {"minItems": settings.dim, "maxItems": settings.dim} if settings else {"minItems": 1}
    return {"type": "array", "items": _build_number_schema(settings), **length}


def _build_number_schema(settings: PointSettings | None) -> JsonSchema:
    return {"type": ["number", "null"] if settings and settings.fill else "number"}


def _build_coordinate_rules(settings: PointSettings | None) -> list[JsonSchema]:
    if not (settings and settings.columns):
        return [_build_field_rule((settings and settings.vector) or "point", _build_vector_schema(settings))]
    number = _build_number_schema(settings)
    required = [_build_field_rule(name, number) for name in settings.columns]
    if settings.fill is None:
        return required
    return [
        {"anyOf": required},
        *(_build_field_rule(name, number, required=False) for name in settings.columns),
    ]


def _build_optional_coordinate_rules(settings: PointSettings | None) -> list[JsonSchema]:
    """A deletion by id needs no coordinates, but those that it has must be parseable."""
    number = {"type": ["number", "null"]}
    if settings and settings.columns:
        return [_build_field_rule(name, number, required=False) for name in settings.columns]
    vector = _build_vector_schema(settings) | {"type": ["array", "null"], "items": number}
    return [_build_field_rule((settings and settings.vector) or "point", vector, required=False)]


def _build_field_rule(path: str, field_schema: JsonSchema, required: bool = True) -> JsonSchema:
    """Apply `field_schema` to the field named `path` or, if there is none, to the nested field at that path."""
    direct: JsonSchema = {"properties": {path: field_schema}}
    parent, _, inner_path = path.partition(".")
    if not inner_path:
        return direct | {"required": [path]} if required else direct
    nested = _build_field_rule(inner_path, field_schema, required) | ({"type": "object"} if required else {})
    return {"if": {"required": [path]}, "then": direct, "else": _build_field_rule(parent, nested, required)}


def _build_operation_rule(*operations: str) -> JsonSchema:
    return _build_field_rule("op", {"type": "string", "pattern": _build_pattern(*operations)})


def _build_pattern(*words: str) -> str:
    """Match any of `words` in any letter case. JSON Schema patterns have no flag for that."""
    alternatives = ("".join(f"[{letter}{letter.upper()}]" for letter in word) for word in words)
    return rf"^\s*({'|'.join(alternatives)})\s*$"
