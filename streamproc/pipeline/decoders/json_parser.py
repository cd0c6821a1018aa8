"""Parses JSON events, and dicts from Avro, into an `EventBatch`.

Each record is parsed separately against a fixed schema, so other records cannot change its result.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple
from uuid import UUID

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import UNSET

from streamproc.batches import DecodedPart, EventBatch, Reject, build_error_column, parse_operations
from streamproc.pipeline.decoders.fields import get_field
from streamproc.pipeline.decoders.json_columns import (
    ABSENT,
    Label,
    build_label_column,
    convert_to_matrix,
    find_present_points,
    is_all_none,
)
from streamproc.pipeline.decoders.json_structs import (
    PARSE_ERRORS,
    FieldSpecs,
    compile_getter,
    decode_values,
    define_flat_struct,
    define_nested_struct,
    escape_name,
    list_parents,
    replace_null_objects,
    supports_typed_parsing,
)
from streamproc.pipeline.events.field_values import build_field_column

# Records are parsed in chunks of this many coordinates, so that their Python objects stay in the CPU cache.
_COORDINATES_PER_CHUNK = 8192
_LENIENT_DECODER = msgspec.json.Decoder(float_hook=float)  # accepts numbers that are out of range
_LOGICAL_TYPES = frozenset({Decimal, UUID, list})


class EventLayout(NamedTuple):
    """The name or dotted path of each field of an event."""

    dim: int
    columns: tuple[str, ...] | None = None
    op: str = "op"
    id: str = "id"
    point: str = "point"
    old: str | None = "old"  # None ignores the field
    weight: str | None = None
    group: str | None = None
    allows_missing: bool = False  # whether coordinates may be null or absent
    extra_fields: tuple[str, ...] = ()  # see `Config.extra_fields`


class ParsedEvents(NamedTuple):
    """The parseable records, a reject for each other record, and the extra fields of the events by path."""

    part: DecodedPart
    rejects: list[Reject]
    fields: dict[str, pa.Array]
    old_fields: dict[str, pa.Array]


class _CompiledParser(NamedTuple):
    """Functions for one layout. They make and read structs whose types are generated at run time.

    Attributes:
        decoders: Each parses the JSON text of one record shape with no Python call, and raises for any other.
        parse_value: Parses any value, with the same result as a decoder that accepts it.
        object_paths: The nested objects that hold fields.
        get_point: Returns a sequence of coordinates, or None.
    """

    decoders: list[Callable[[Any], Any]]
    parse_value: Callable[[Any], Any]
    object_paths: list[str]
    get_point: Callable[[Any], Any]
    get_id: Callable[[Any], Any]
    get_weight: Callable[[Any], Any]
    get_group: Callable[[Any], Any]
    extra_getters: dict[str, Callable[[Any], Any]]


def parse_events(values: Sequence[object], layout: EventLayout) -> ParsedEvents:
    """Parse `values`, which are JSON text, deserialised records or None, as events."""
    parser = _compile_parser(layout)
    X = np.empty((len(values), layout.dim))
    operation_names: list[str | None] = []
    ids: list[Label] = []
    olds: list[Any] = []
    weights: list[float | None] = []
    groups: list[Label] = []
    rejects: list[Reject] = []
    extra_values: dict[str, list[object]] = {path: [] for path in layout.extra_fields}
    value_errors: dict[int, str] = {}
    chunk_size = max(64, _COORDINATES_PER_CHUNK // layout.dim)
    for start in range(0, len(values), chunk_size):
        chunk = values[start : start + chunk_size]
        events, failed_rows = decode_values(_select_decoder(parser, chunk[0]), chunk)
        for row in failed_rows:
            try:
                events[row] = parser.parse_value(chunk[row])
            except PARSE_ERRORS as error:
                reason = _describe_parse_error(error, chunk[row], layout)
                events[row] = _parse_without_point(chunk[row], layout, parser)
                if events[row] is None:
                    rejects.append(Reject(start + row, reason))
                else:
                    value_errors[start + row - len(rejects)] = reason
        if failed_rows:
            events = list(filter(None, events))
        replace_null_objects(events, parser.object_paths)
        X[len(ids) : len(ids) + len(events)] = convert_to_matrix(
            list(map(parser.get_point, events)), layout.dim
        )
        operation_names += [event.op for event in events]
        ids += map(parser.get_id, events)
        if layout.old:
            olds += [event.old for event in events]
        if layout.weight:
            weights += map(parser.get_weight, events)
        if layout.group:
            groups += map(parser.get_group, events)
        for path, get_value in parser.extra_getters.items():
            extra_values[path] += map(get_value, events)

    X = X[: len(ids)]
    names = None if is_all_none(operation_names) else pa.array(operation_names, pa.large_string())
    batch = EventBatch(
        X,
        None if names is None else parse_operations(names),
        build_label_column(ids),
        np.array(weights, np.float64) if layout.weight else None,
        build_label_column(groups),
        has_point=find_present_points(X) if layout.allows_missing else None,
        operation_names=names,
        value_errors=build_error_column(value_errors, len(ids)),
        **({} if is_all_none(olds) else _build_old_columns(olds, layout, parser)),
    )
    record_indices = np.delete(np.arange(len(values)), [reject.index for reject in rejects])
    fields = {path: build_field_column(column) for path, column in extra_values.items()}
    old_fields = {} if batch.old_points is None else _build_old_fields(olds, extra_values, layout, parser)
    return ParsedEvents(DecodedPart(batch, record_indices), rejects, fields, old_fields)


def extract_id(value: Any, layout: EventLayout) -> str | None:
    """Return the id of an event that is otherwise invalid, or None if the id is unreadable too."""
    try:
        record = value if isinstance(value, dict) else _LENIENT_DECODER.decode(value)
        event_id = msgspec.convert(_convert_logical_type(get_field(record, layout.id)), Label)
    except PARSE_ERRORS:
        return None
    return None if event_id is None else str(event_id)


def _select_decoder(parser: _CompiledParser, sample: object) -> Callable[[Any], Any]:
    """Return the quickest function for values of the shape of `sample`. The choice changes no result."""
    for decode in parser.decoders:
        with suppress(*PARSE_ERRORS):
            decode(sample)
            return decode
    return parser.decoders[0] if parser.decoders and not isinstance(sample, dict) else parser.parse_value


def _parse_without_point(value: Any, layout: EventLayout, parser: _CompiledParser) -> Any:
    """Parse an invalid event without its point, weight and group, which a rule may not need. Returns None on error."""
    if not (layout.extra_fields and layout.allows_missing):
        return None
    paths = {layout.op, layout.id, layout.old or layout.op, *layout.extra_fields}
    try:
        record = value if isinstance(value, dict) else _LENIENT_DECODER.decode(value)
        if isinstance(record, dict):
            return parser.parse_value({path: get_field(record, path) for path in paths})
    except PARSE_ERRORS:
        pass
    return None


@lru_cache(maxsize=16)
def _compile_parser(layout: EventLayout) -> _CompiledParser:
    attributes = [f"c{i}" for i in range(layout.dim)]
    number_type: Any = float | None if layout.allows_missing else float
    # Unlike a tuple, this struct is never visited by the garbage collector.
    vector_type: Any = msgspec.defstruct(
        "Point",
        [(attribute, number_type) for attribute in attributes],
        array_like=True,
        forbid_unknown_fields=True,
        gc=False,
    )
    coordinate_fields: FieldSpecs
    if layout.columns:
        default = (ABSENT,) if layout.allows_missing else ()
        coordinate_fields = {
            path: (attribute, number_type, *default)
            for path, attribute in zip(layout.columns, attributes, strict=True)
        }
    elif layout.allows_missing:
        coordinate_fields = {layout.point: ("point", vector_type | None, None)}
    else:
        coordinate_fields = {layout.point: ("point", vector_type)}

    # One field may have two roles: a coordinate and the weight, or the id and the group.
    fields = coordinate_fields | {layout.op: ("op", str | None, None), layout.id: ("id", Label, None)}
    old_fields = dict(coordinate_fields)
    if layout.weight:
        attribute = fields.setdefault(layout.weight, ("weight", float | None, None))[0]
        old_fields.setdefault(layout.weight, (attribute, float | None, None))
    if layout.group:
        attribute = fields.setdefault(layout.group, ("group", Label, None))[0]
        old_fields[layout.group] = (attribute, Label, UNSET)
    for index, path in enumerate(layout.extra_fields):
        attribute = fields.setdefault(path, (f"extra{index}", Any, None))[0]
        old_fields.setdefault(path, (attribute, Any, UNSET))

    def add_old_field(old_type: Any) -> FieldSpecs:
        if not layout.columns:
            # A union cannot hold two kinds of struct, so a bare list of coordinates is then a tuple.
            tuple_type: Any = tuple[(number_type,) * layout.dim]  # type: ignore[misc]
            old_type = old_type | tuple_type if _has_old_attributes(layout) else vector_type
        return fields | {layout.old: ("old", old_type | None, None)} if layout.old else fields

    flat_fields = add_old_field(define_flat_struct(old_fields))
    flat_type, object_paths = define_flat_struct(flat_fields), list_parents(fields)
    select_fields, select_old_fields = (
        _compile_field_selector(flat_fields),
        _compile_field_selector(old_fields),
    )
    event_types = [flat_type] if supports_typed_parsing(flat_fields) else []
    if event_types and object_paths:
        nested_fields = add_old_field(define_nested_struct(old_fields))
        event_types.insert(0, define_nested_struct(nested_fields, allows_null_objects=True))
    decoders: list[Callable[[Any], Any]] = [msgspec.json.Decoder(each).decode for each in event_types]

    def parse_value(value: Any) -> Any:
        if not isinstance(value, dict):
            if len(decoders) == 1:
                return decoders[0](value)
            for decode in decoders:
                with suppress(msgspec.ValidationError):
                    return decode(value)
            value = msgspec.json.decode(value)
        flattened = select_fields(value)
        if isinstance(flattened, dict) and layout.old in flattened:
            flattened[layout.old] = select_old_fields(flattened[layout.old])
        return msgspec.convert(flattened, flat_type)

    get_point = compile_getter(fields, *(layout.columns or (layout.point,)))
    return _CompiledParser(
        decoders,
        parse_value,
        object_paths,
        (lambda event: (get_point(event),)) if layout.columns and layout.dim == 1 else get_point,
        compile_getter(fields, layout.id),
        compile_getter(fields, layout.weight or layout.id),
        compile_getter(fields, layout.group or layout.id),
        {path: compile_getter(fields, path) for path in layout.extra_fields},
    )


def _has_old_attributes(layout: EventLayout) -> bool:
    return bool(layout.weight or layout.group or layout.extra_fields)


def _compile_field_selector(fields: FieldSpecs) -> Callable[[object], object]:
    """Return a function that moves the `fields` of a dict to the top level, and returns any other value unchanged."""
    paths = [(path, escape_name(path), "." in path) for path in fields]

    def select_fields(record: object) -> object:
        if not isinstance(record, dict):
            return record
        selected = {}
        for path, name, is_dotted in paths:
            value = record.get(path, UNSET)
            if value is UNSET and is_dotted:
                value = get_field(record, path, UNSET)
            if value is not UNSET:
                selected[name] = _convert_logical_type(value) if type(value) in _LOGICAL_TYPES else value
        return selected

    return select_fields


def _convert_logical_type(value: Any) -> object:
    """Convert Avro's decimals and UUIDs to the values that JSON would give."""
    value_type = type(value)
    if value_type is Decimal:
        return int(value) if value == value.to_integral_value() else float(value)
    if value_type is list and value and type(value[0]) is Decimal:
        return list(map(_convert_logical_type, value))
    return str(value) if value_type is UUID else value


def _build_old_columns(olds: list[Any], layout: EventLayout, parser: _CompiledParser) -> dict[str, Any]:
    """Return the `EventBatch` fields that come from `old`."""
    is_present = np.array([old is not None for old in olds])
    points = [old for old in olds if old is not None]
    if layout.columns:
        points = list(map(parser.get_point, points))
    elif _has_old_attributes(layout):
        points = [parser.get_point(old) if isinstance(old, msgspec.Struct) else old for old in points]
    X = np.full((len(olds), layout.dim), np.nan)
    X[is_present] = convert_to_matrix(points, layout.dim)
    if layout.allows_missing and (has_coordinates := find_present_points(X)) is not None:
        is_present &= has_coordinates
    columns: dict[str, Any] = {"old_points": X, "has_old_point": is_present}
    if layout.weight:
        weights = [parser.get_weight(old) if isinstance(old, msgspec.Struct) else None for old in olds]
        columns["old_weights"] = np.array(weights, np.float64)
    if layout.group:
        groups = [parser.get_group(old) if isinstance(old, msgspec.Struct) else UNSET for old in olds]
        columns["old_groups"] = build_label_column(
            [None if group is UNSET else "" if group is None else group for group in groups]
        )
    return columns


def _build_old_fields(
    olds: list[Any], extra_values: dict[str, list[object]], layout: EventLayout, parser: _CompiledParser
) -> dict[str, pa.Array]:
    """Return the extra fields as they were before each update. One that `old` omits is unchanged."""
    rows = [row for row, old in enumerate(olds) if isinstance(old, msgspec.Struct)] if extra_values else []
    old_fields = {}
    for path, get_value in parser.extra_getters.items():
        values, omitted = extra_values[path].copy(), None if path == layout.weight else UNSET
        for row in rows:
            if (value := get_value(olds[row])) is not omitted:
                values[row] = value
        old_fields[path] = build_field_column(values)
    return old_fields


def _describe_parse_error(error: Exception, value: object, layout: EventLayout) -> str:
    if not value and not isinstance(value, dict):
        return "the record is empty; an event is a JSON object, and a deletion carries its point"
    detail = str(error)[:200].replace("`$.", "`")
    if not isinstance(error, msgspec.ValidationError):
        if isinstance(value, bytes) and value.startswith(b"{") and (b"NaN" in value or b"Infinity" in value):
            return f"not valid JSON, which has no NaN or Infinity; coordinates must be finite ({detail})"
        return f"not valid JSON: {detail.removeprefix('JSON is malformed: ')}"
    if "length" in detail and detail.startswith("Expected `array`"):
        return f"wrong dimension: a point has {layout.dim} coordinates here ({detail})"
    if detail.startswith("Object missing"):
        return f"{detail}; every event carries its coordinates, a deletion too"
    return f"invalid event: {detail}"
