"""Fields of a parsed record by dotted path, and ids from record keys."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Annotated, Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamproc.pipeline.decoders.connect import is_wrapper, split_wrapper, split_wrappers
from streamproc.pipeline.decoders.json_columns import build_label_column
from streamproc.pipeline.decoders.json_structs import decode_values, escape_name


def get_field(record: object, path: str, default: object = None) -> object:
    """Return the field named `path`, or else the nested field at that dotted path, or else `default`."""
    if not isinstance(record, dict):
        return default
    if path in record:
        return record[path]
    dot = path.find(".")
    while dot >= 0:
        if (value := get_field(record.get(path[:dot]), path[dot + 1 :], default)) is not default:
            return value
        dot = path.find(".", dot + 1)
    return default


def parse_key(key: object) -> object:
    """Return the content of a key, which is bytes or already deserialised: text, a scalar or a dict of fields."""
    if isinstance(key, bytes):
        try:
            text = key.decode()
        except UnicodeDecodeError:
            return key
        if not text.startswith(("{", '"')):
            return text
        try:
            key = msgspec.json.decode(key)
        except ValueError, RecursionError:
            return text
    return key["payload"] if is_wrapper(key) else key


def convert_key_to_id(key: object) -> str | None:
    """Return the id that `key` names, or None if it names none.

    The keys 17, "17" and {"id": 17} all give "17". A key of several fields gives JSON text with sorted names.
    """
    fields = parse_key(key)
    try:
        if isinstance(fields, dict) and len(fields) > 1:
            texts = {name: _format_key_value(value) for name, value in fields.items()}
            return msgspec.json.encode(texts, order="sorted").decode()
        return (
            _format_key_value(next(iter(fields.values()), None) if isinstance(fields, dict) else fields)
            or None
        )
    except RecursionError:
        return None


def convert_keys_to_ids(keys: Sequence[object]) -> pa.Array:
    """Return `convert_key_to_id` of each key as a text array. Plain text keys need no parsing."""
    try:
        ids = pa.array(keys, pa.large_binary()).cast(pa.large_string())
    except pa.ArrowException, TypeError:
        return pa.array(map(convert_key_to_id, keys), pa.large_string())
    is_json = pc.or_(pc.starts_with(ids, "{"), pc.starts_with(ids, '"'))
    needs_parsing = pc.or_(is_json, pc.equal(pc.binary_length(ids), 0)).fill_null(False)
    rows = np.flatnonzero(np.asarray(needs_parsing)).tolist()
    if not rows:
        return ids
    if len(rows) == len(keys):
        return _convert_json_keys(keys)
    return pc.replace_with_mask(ids, needs_parsing, _convert_json_keys([keys[row] for row in rows]))


def _convert_json_keys(keys: Sequence[object]) -> pa.Array:
    """Return `convert_key_to_id` of each key. Those with the one field of the first key are parsed by a struct."""
    fields = parse_key(keys[0])
    if not isinstance(fields, dict) or len(fields) != 1 or not (decode := _compile_key_decoder(*fields)):
        return pa.array(list(map(convert_key_to_id, keys)), pa.large_string())
    records, failed_rows = decode_values(decode, split_wrappers(keys)[0] if split_wrapper(keys[0]) else keys)
    ids = [record and record.value for record in records]
    for row in failed_rows:
        ids[row] = convert_key_to_id(keys[row])
    labels = build_label_column(ids)
    return pa.nulls(len(ids), pa.large_string()) if labels is None else labels.cast(pa.large_string())


@lru_cache(maxsize=16)
def _compile_key_decoder(name: str) -> Callable[[Any], Any] | None:
    if escape_name(name) != name:
        return None
    field = ("value", int | Annotated[str, msgspec.Meta(min_length=1)])
    key_type = msgspec.defstruct("Key", [field], rename={"value": name}, forbid_unknown_fields=True, gc=False)
    return msgspec.json.Decoder(key_type).decode


def _format_key_value(value: object) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return "0x" + value.hex()
    if isinstance(value, dict | list | bool):
        return msgspec.json.encode(value, order="sorted").decode()
    return str(value)
