"""The reader of JSON Lines files. Nested fields become columns with dotted names.

Arrow parses a block in parallel. A block whose types vary, or that has an error, is parsed line by line.
"""

import io
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

import pyarrow as pa
import pyarrow.json

from streamproc.column_names import normalize_name
from streamproc.config_tables import EVENT_FIELDS
from streamproc.errors import UserError
from streamproc.files.arrow_tables import flatten_structs
from streamproc.files.blocks import TextBlock, decode_text
from streamproc.files.columns import ColumnSelection, check_column_count, select_columns
from streamproc.files.conversion import Column, ColumnConverter
from streamproc.files.parsing import infer_number_formats, is_missing
from streamproc.files.source import (
    MAX_BATCH_VALUES,
    SAMPLE_ROWS,
    FileSource,
    LineNumbers,
    ReadOptions,
    RowBatch,
    SourceLocation,
)

MAX_DEPTH = 32
_SAMPLE_BYTES = 1 << 20
# Arrow matches field names exactly, so a block that has one of these is parsed line by line.
_CAPITALIZED_FIELDS = [
    f'"{convert(name)}"'.encode() for name in EVENT_FIELDS for convert in (str.upper, str.title)
]

type _FieldSamples = dict[str, list[object]]
type _TypeTree = dict[str, pa.DataType | _TypeTree]


class _JsonRecord(NamedTuple):
    fields: dict[str, object]  # by dotted name
    top_level_names: Set[str]


def read_json_lines(
    location: SourceLocation, first_block: TextBlock, other_blocks: Iterator[TextBlock], options: ReadOptions
) -> FileSource:
    """Select columns from the start of `first_block`, and return a source that parses all blocks lazily."""
    samples, nested_names = _sample_fields(location, first_block, options)
    # The fields of deletions and updates may first appear after the sample.
    old_names = [f"old.{name}" for name in samples if name not in EVENT_FIELDS and not name.startswith("old")]
    late_names = [
        name
        for name in (*EVENT_FIELDS, *old_names)
        if name not in samples
        and name not in options.partition_values
        and name.replace("old.", "old_") not in samples
    ]
    names = [*samples, *late_names]
    selection, notes = select_columns(location, names, [samples[name] for name in names], options)
    if any(re.search("[\ud800-\udfff]", names[index]) for index in selection.used_indices):
        raise UserError(f"{location.file} has a field whose name is not UTF-8; save the file as UTF-8")
    numeric_samples = {index: samples[names[index]] for index in selection.numeric_indices}
    number_formats = infer_number_formats(names, numeric_samples, options.decimal or ".")
    schema = _build_arrow_schema(selection, samples, nested_names.union(late_names))

    def generate_batches() -> Iterator[RowBatch]:
        max_line_count = max(1, MAX_BATCH_VALUES // len(selection.used_indices))
        lacks_deletion_flag = not any(name.endswith("__deleted") for name in names)
        for block in chain([first_block], other_blocks):
            if (
                lacks_deletion_flag
                and b"_" in block.data
                and (offset := block.data.find(b'"__deleted":')) >= 0
            ):
                reason = "`__deleted` appears here, but not in the first rows; write it on every line"
                raise location.create_error(block.lines[block.data.count(b"\n", 0, offset)], reason)
            # Blank lines are dropped here only where they would cause many small parts.
            dense_block = block.drop_blank_lines() if block.line_count > max_line_count else block
            for part in dense_block.split_lines(max_line_count):
                lines, columns = _parse_block(location, part, selection, schema)
                yield from ColumnConverter(
                    location, selection, number_formats, columns, lines
                ).convert_batches()

    return FileSource(location.file, selection.build_schema(), notes, generate_batches())


def _sample_fields(
    location: SourceLocation, block: TextBlock, options: ReadOptions
) -> tuple[_FieldSamples, set[str]]:
    """Return the first non-missing values of each field, and the names whose dots denote nesting."""
    samples: _FieldSamples = defaultdict(list)
    nested_names: set[str] = set()
    record_count = min(
        SAMPLE_ROWS, block.line_count, max(20, block.line_count * _SAMPLE_BYTES // len(block.data))
    )
    for record in islice(_parse_records(location, block), record_count):
        nested_names |= record.fields.keys() - record.top_level_names
        for name, value in record.fields.items():
            samples[name] += [] if is_missing(value) else [value]
        check_column_count(location, len(samples))
    # A field such as `cancelled_at` may first appear after the sample.
    for path in (*options.where, *options.delete_when):
        if normalize_name(path) not in map(normalize_name, (*samples, *options.partition_values)):
            samples[path] = []
            nested_names.add(path)
    if record_count == 1 and _is_document(samples):
        raise UserError(
            f"{location.file} is one JSON document, such as GeoJSON or a pandas table. Write one JSON object on each "
            'line, as `jq -c .features[]` and `to_json(orient="records", lines=True)` do'
        )
    deletion_count = sum(str(op).lower() == "delete" for op in samples.get("op", ()))
    if options.dim and deletion_count == record_count and samples.keys() <= {"op", options.id or "id"}:
        # A file that starts with deletions by id may continue with points, in the stream's fields.
        placeholders = _create_placeholder_samples(options, options.dim)
        samples |= placeholders
        nested_names |= placeholders.keys()
    return samples, nested_names


def _is_document(samples: _FieldSamples) -> bool:
    is_indexed_by_row = bool(samples) and all(re.fullmatch(r".+\.\d+", name) for name in samples)
    return samples.get("type") == ["FeatureCollection"] or is_indexed_by_row


def _create_placeholder_samples(options: ReadOptions, dim: int) -> _FieldSamples:
    names = options.columns or options.configured_columns or ["point"]
    coordinate = 0 if options.configured_columns and len(names) == dim else [0] * dim
    samples: _FieldSamples = {name: [coordinate] for name in names}
    return samples | {name: [value] for name, value in ((options.weight, 0), (options.group, "")) if name}


def _parse_records(location: SourceLocation, block: TextBlock) -> Iterator[_JsonRecord]:
    for line_number, line in zip(block.lines, io.BytesIO(block.data), strict=True):
        try:
            record = json.loads(decode_text(line))
            if not isinstance(record, dict):
                raise ValueError("this is not an object")
            fields = dict(flatten_fields(record))
        except (ValueError, RecursionError) as error:
            cause = "nested too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", error)
            reason = f"not valid JSON ({cause}). Write one JSON object on each line"
            raise location.create_error(line_number, reason) from None
        yield _JsonRecord(fields, record.keys())


def flatten_fields(
    record: Mapping[str, object], prefix: str = "", depth: int = 0
) -> Iterator[tuple[str, object]]:
    """Yield the dotted path and the value of each field of `record` that is not an object."""
    for name, value in record.items():
        if not prefix and name.lower() in EVENT_FIELDS:
            name = name.lower()
        if isinstance(value, dict) and depth < MAX_DEPTH:
            yield from flatten_fields(value, f"{prefix}{name}.", depth + 1)
        else:
            yield prefix + name, value


def _build_arrow_schema(
    selection: ColumnSelection, samples: _FieldSamples, nested_names: Set[str]
) -> pa.Schema | None:
    """Return the schema of the selected fields, or None if one field would be both a value and an object."""

    def get_first_type(index: int) -> type:
        return type(next(iter(samples[selection.names[index]]), None))

    types = dict.fromkeys(selection.numeric_indices, pa.float64())
    if vector := selection.vector:
        vector_type = (
            pa.string() if get_first_type(selection.new.coordinates[0]) is str else pa.list_(pa.float64())
        )
        types |= dict.fromkeys(selection.new.coordinates + selection.old.coordinates, vector_type)
        if vector.indices_column is not None:
            types[vector.indices_column] = vector_type
    label_types = {int: pa.int64(), bool: pa.bool_()}
    if selection.extra:  # a Unix time may have a fraction
        label_types[float] = pa.float64()
    types |= {index: label_types.get(get_first_type(index), pa.string()) for index in selection.label_indices}
    tree: _TypeTree = {}
    for index, data_type in types.items():
        name = selection.names[index]
        *parents, leaf = name.split(".") if name in nested_names else [name]
        node = tree
        for parent in parents:
            if not isinstance(child := node.setdefault(parent, {}), dict):
                return None
            node = child
        if node.setdefault(leaf, data_type) is not data_type:
            return None
    return pa.schema(_list_arrow_fields(tree))


def _list_arrow_fields(tree: _TypeTree) -> list[tuple[str, pa.DataType]]:
    return [
        (name, pa.struct(_list_arrow_fields(node)) if isinstance(node, dict) else node)
        for name, node in tree.items()
    ]


def _parse_block(
    location: SourceLocation, block: TextBlock, selection: ColumnSelection, schema: pa.Schema | None
) -> tuple[LineNumbers, Mapping[int, Column]]:
    """Return the line number of each record in `block`, and the selected columns."""
    names = {index: selection.names[index] for index in selection.used_indices}
    # The search for one capital letter is much faster, and usually fails.
    has_capitals = any(field[1:2] in block.data and field in block.data for field in _CAPITALIZED_FIELDS)
    if schema is not None and not has_capitals:
        with suppress(pa.ArrowInvalid):
            options = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
            table = flatten_structs(
                pyarrow.json.read_json(pa.BufferReader(block.data), parse_options=options)
            )
            if len(table) != block.line_count:
                block = block.drop_blank_lines()
            if len(table) == block.line_count:
                table.validate(full=True)
                return block.lines, {index: table[name] for index, name in names.items()}
    block = block.drop_blank_lines()
    columns: dict[int, list[object]] = {index: [] for index in names}
    for record in _parse_records(location, block):
        for index, column in columns.items():
            column.append(record.fields.get(names[index]))
    return block.lines, columns
