"""Parses the usual Debezium records with msgspec structs, which takes no Python call for each record.

A usual record is a create, update, delete or tombstone in JSON. Its key gives the id, and the columns in use hold
plain numbers and text, whose meaning depends on no schema. `debezium.py` decodes all other records one at a time.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import compress
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamproc.batches import DecodedPart, EventBatch, Operation
from streamproc.config import Config
from streamproc.config_tables import PointSettings
from streamproc.pipeline.decoders.connect import find_decimal_scales, split_wrapper, split_wrappers
from streamproc.pipeline.decoders.debezium_envelope import format_table_name
from streamproc.pipeline.decoders.debezium_values import PLACEHOLDER_NUMBERS, PLACEHOLDER_TEXTS
from streamproc.pipeline.decoders.fields import convert_keys_to_ids
from streamproc.pipeline.decoders.json_columns import build_label_column, convert_to_matrix
from streamproc.pipeline.decoders.json_structs import (
    FieldSpecs,
    compile_getter,
    decode_values,
    define_flat_struct,
    list_parents,
    supports_typed_parsing,
)

_TOMBSTONE_TEXT = b'{"op":"d","after":null,"source":{}}'
_Scalar = int | float | bool | str | None


class ParsedChanges(NamedTuple):
    """The events of some change records, before the rules are applied.

    Attributes:
        part: The events.
        extra_values: For each of `Config.extra_fields`, one value per event.
        old_keys: The value of `key_by` before each event. It is empty without `key_by`.
        deletion_indices: The records that are deletes. Tombstones are omitted: they repeat their delete's headers.
    """

    part: DecodedPart
    extra_values: dict[str, list[object]]
    old_keys: list[object]
    deletion_indices: list[int]


class _Source(msgspec.Struct, gc=False):
    db: str | None = None
    schema: str | None = None
    table: str | None = None


class _CompiledParser(NamedTuple):
    decode: Callable[[Any], Any]
    deleted_row: Any  # replaces the row of a deletion
    get_point: Callable[[Any], Any]
    getters: dict[str, Callable[[Any], Any]]  # of the weight, the group and the extra fields, by path


def parse_typed_changes(
    values: Sequence[object], keys: Sequence[object] | None, config: Config
) -> ParsedChanges | None:
    """Return the changes in the usual records among `values`, or None if there are none."""
    settings, key_by = config.points, config.key_by
    if not keys or not (parser := _compile_parser(settings, config.extra_fields, key_by)):
        return None
    records = _decode_records(values, parser)
    deleted_row = parser.deleted_row
    rows = [record and (deleted_row if record.op == "d" else record.after) for record in records]
    if not any(rows):
        return None
    ids = convert_keys_to_ids(keys)
    is_usual = ~np.asarray(pc.match_substring(ids, '"$').fill_null(True))  # MongoDB's ids need parsing
    if not all(rows):
        is_usual &= list(map(bool, rows))
    columns = {path: [row and get_value(row) for row in rows] for path, get_value in parser.getters.items()}
    old_keys = [_read_old_key(*pair) for pair in zip(records, columns[key_by], strict=True)] if key_by else []
    for column in (*columns.values(), old_keys):
        if not PLACEHOLDER_TEXTS.isdisjoint(column):
            is_usual &= [value not in PLACEHOLDER_TEXTS for value in column]
    if not is_usual.all():
        mask, ids = is_usual.tolist(), ids.filter(is_usual)
        records, rows, old_keys = (list(compress(each, mask)) for each in (records, rows, old_keys))
        columns = {path: list(compress(column, mask)) for path, column in columns.items()}
    is_deletion = np.frombuffer(bytes([row is deleted_row for row in rows]), bool)
    events = EventBatch(
        convert_to_matrix(list(map(parser.get_point, rows)), settings.dim).astype(np.float64),
        np.where(is_deletion, np.int8(Operation.DELETE), np.int8(Operation.UPSERT)),
        ids,
        np.array(columns[settings.weight], np.float64) if settings.weight else None,
        build_label_column(columns[settings.group]) if settings.group else None,
        source_tables=_build_table_names(records, is_deletion),
    )
    record_indices = np.flatnonzero(is_usual)
    return ParsedChanges(
        DecodedPart(events, record_indices),
        {path: columns[path] for path in config.extra_fields},
        old_keys,
        [index for index in record_indices[is_deletion].tolist() if values[index] is not None],
    )


@lru_cache(maxsize=16)
def _compile_parser(
    settings: PointSettings, extra_fields: tuple[str, ...], key_by: str | None
) -> _CompiledParser | None:
    """Return None if the structs cannot read the configured columns as `debezium_rows.py` does."""
    dim, point_paths = settings.dim, settings.columns or (settings.vector or "point",)
    point_type: Any = Annotated[list[float], msgspec.Meta(min_length=dim, max_length=dim)]
    field_types: dict[str, Any] = dict.fromkeys(extra_fields, _Scalar)
    field_types |= {settings.group: int | str | None} if settings.group else {}
    field_types |= {settings.weight: float | None} if settings.weight else {}
    attribute_paths = list(field_types)
    field_types |= dict.fromkeys(point_paths, float if settings.columns else point_type)
    fields: FieldSpecs = {path: (f"c{index}", each) for index, (path, each) in enumerate(field_types.items())}
    if (
        list_parents(fields)
        or not supports_typed_parsing(fields)
        or not set(point_paths).isdisjoint(attribute_paths)
        or (settings.group and settings.group == settings.weight)
        or (not settings.columns and dim == len(PLACEHOLDER_NUMBERS))
    ):
        return None
    row_type = define_flat_struct(fields)
    envelope: FieldSpecs = {
        "op": ("op", Literal["c", "r", "u", "d"]),
        "after": ("after", row_type | None),
        "source": ("source", _Source),
    }
    if key_by:
        envelope["before"] = ("before", define_flat_struct({key_by: ("key", _Scalar, None)}) | None, None)
    zero = 0.0 if settings.columns else [0.0] * dim
    get_point = compile_getter(fields, *point_paths)
    return _CompiledParser(
        msgspec.json.Decoder(define_flat_struct(envelope)).decode,
        row_type(*(zero if path in point_paths else None for path in fields)),
        (lambda row: (get_point(row),)) if settings.columns and dim == 1 else get_point,
        {path: compile_getter(fields, path) for path in attribute_paths},
    )


def _decode_records(values: Sequence[object], parser: _CompiledParser) -> list[Any]:
    """Return the struct of each value, or None if the value does not fit it."""
    texts = [_TOMBSTONE_TEXT if value is None else value for value in values]
    if not split_wrapper(texts[0]):
        records, failed_indices = decode_values(parser.decode, texts)
        if not any(split_wrapper(texts[index]) for index in failed_indices):
            return records
    payloads, schemas = split_wrappers(texts)
    records, _ = decode_values(parser.decode, payloads)
    paths = [f"after.{path}" for path in parser.getters]
    # A binary decimal is text, which only the schema distinguishes from other text.
    if binary := {each for each in set(schemas) if each and find_decimal_scales(each).keys() & paths}:
        return [None if schema in binary else record for record, schema in zip(records, schemas, strict=True)]
    return records


def _read_old_key(record: Any, new_key: object) -> object:
    old_key = record.before.key if record and record.op == "u" and record.before else None
    return new_key if old_key is None else old_key


def _build_table_names(records: list[Any], is_deletion: np.ndarray) -> pa.Array:
    """Return the table of each upsert, and null for each deletion."""
    sources = [record.source for record in records if record.op != "d"]
    if sources and sources.count(sources[0]) == len(sources):  # only a topic of routed tables has several
        distinct, codes = sources[:1], np.zeros(len(sources), np.int64)
    else:
        distinct, codes = sources, np.arange(len(sources))
    names = pa.array(
        [format_table_name(msgspec.structs.asdict(each)) for each in distinct], pa.large_string()
    )
    return pc.replace_with_mask(pa.nulls(len(records), names.type), ~is_deletion, names.take(codes))
