"""The byte format of a sketch. It is canonical: equal contents give equal bytes, whatever the history.

Numbers are little-endian.

    "SPSKETCH" | u16 version | u64 total length | u32 n | n bytes of JSON: the settings
    i64 insertions minus deletions
    u32 n | n items (i64 count, u64 tag, payload words) of the strata that decode completely, sorted by hash
    u32 n | n saturated strata, ascending: i32 number | K-set | heavy hitter counters
    cell counters of the saturated strata
    16 bytes: MurmurHash3 x64 128 of all the above

The JSON has sorted keys and omits settings at their defaults, so a new setting changes no existing file. The
settings determine the length of a payload. A set of tables is a u64 with one bit for each table that is not all
zeros, followed for each such table by a bitmap of its non-zero rows and by those rows. The plain tables of a
K-set are table_mask densely, without a bitmap, so that a short file cannot cause a large allocation.

The cell methods store this instead of the items, the strata and the cell counters:

    u32 n | n non-empty K-sets, ascending: i32 number | u32 n | n cells sorted by hash, or the K-set if n is 0
"""

import json
import struct
from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Any, cast

import mmh3
import numpy as np

from sketches.cells.state import CellState
from sketches.dynamic.decoding import count_saturated_strata, decode_strata, validate_stored_points
from sketches.dynamic.heavy_hitters import HeavyHitterCounters
from sketches.dynamic.items import COUNT, PAYLOAD, TAG, create_empty_items, sort_items
from sketches.dynamic.kset import PLAIN_TABLES, PRIME, KSet
from sketches.dynamic.sampler import STRATA
from sketches.dynamic.settings import Settings, create_settings
from sketches.dynamic.strata import StrataState, Stratum
from sketches.dynamic.tables import Tables
from sketches.errors import CorruptDataError
from sketches.redo_log import RedoLog
from sketches.state import SampledState, SketchState

MAGIC, VERSION = b"SPSKETCH", 1
KEYED_MAGIC = b"SPKEYSET"  # see sketches.keyed.serialization
_CLASS_NAMES = {MAGIC: "Sketch", KEYED_MAGIC: "KeyedSketch"}
_HEADER = struct.Struct("<8sHQ")
_CHECKSUM_BYTES = 16
_REMEDY = "restore it from another copy, or rebuild it from its source"


def _write_tables(tables: Tables, width: int, dense_mask: int = 0) -> Iterator[Any]:
    parts, table_mask = [], dense_mask
    for number, rows in tables:
        if dense_mask >> number & 1:
            parts.append(np.ascontiguousarray(rows[:, :width]))
        elif (nonzero_rows := rows.any(axis=1)).any():
            table_mask |= 1 << number
            parts += [
                np.packbits(nonzero_rows, bitorder="little"),
                rows[:, :width].compress(nonzero_rows, axis=0),
            ]
    yield struct.pack("<Q", table_mask)
    yield from parts


def _write_items(items: np.ndarray, lanes: int) -> list[Any]:
    return [struct.pack("<I", len(items)), items.take([COUNT, *range(TAG, lanes)], axis=1)]


def _write_cells(state: CellState) -> list[Any]:
    lanes, kset_count, parts = PAYLOAD + state.grids.layout.payload_words, 0, list[Any]()
    for number, counts in sorted(state.ksets.items()):
        if (cells := counts.decode_cells()) is None:
            parts += [struct.pack("<iI", number, 0), *_write_tables(counts.as_kset(), lanes, PLAIN_TABLES)]
        elif len(cells):
            parts += [struct.pack("<i", number), *_write_items(cells, lanes)]
        else:
            continue
        kset_count += 1
    return [struct.pack("<I", kset_count), *parts]


def _write_strata(state: StrataState) -> list[Any]:
    settings, strata = state.settings, list(decode_strata(state))
    lanes = PAYLOAD + settings.payload_words
    item_lists, saturated_count, parts = [create_empty_items(settings)], 0, list[Any]()
    for stratum in strata:
        if stratum.peeled.is_complete:
            item_lists.append(stratum.peeled.items)
        else:
            saturated_count += 1
            kset, heavy_hitters = stratum.build_kset(settings), stratum.build_heavy_hitter_counters(settings)
            parts += [struct.pack("<i", stratum.stratum), *_write_tables(kset, lanes, PLAIN_TABLES)]
            parts += _write_tables(heavy_hitters, heavy_hitters.rows.shape[1])
    parts[:0] = [
        *_write_items(sort_items(np.concatenate(item_lists)), lanes),
        struct.pack("<I", saturated_count),
    ]
    cell_counters = count_saturated_strata(state, strata)
    return [*parts, *_write_tables(cell_counters, cell_counters.rows.shape[1])]


def serialize_state(state: SketchState, count: int, settings: Settings) -> bytes:
    """Return the bytes of a state whose redo log has been replayed.

    Args:
        state: The contents.
        count: The number of insertions minus deletions.
        settings: The settings of `state`, with the current column names.
    """
    parts: list[Any] = [struct.pack("<q", count)]
    parts += _write_cells(state) if isinstance(state, CellState) else _write_strata(cast(StrataState, state))
    return write_container(MAGIC, VERSION, settings, parts)


def write_container(magic: bytes, version: int, settings: Settings, sections: list[Any]) -> bytes:
    """Return the header, the JSON of `settings`, the buffers in `sections` and the checksum."""
    options = {f.name: value for f in fields(settings) if (value := getattr(settings, f.name)) != f.default}
    text = json.dumps(options, sort_keys=True, separators=(",", ":")).encode()
    parts = [struct.pack("<I", len(text)), text, *sections]
    length = _HEADER.size + sum(memoryview(part).nbytes for part in parts) + _CHECKSUM_BYTES
    parts.insert(0, _HEADER.pack(magic, version, length))
    checksum = mmh3.mmh3_x64_128()
    for part in parts:
        checksum.update(part.ravel().data if isinstance(part, np.ndarray) else part)
    return b"".join([*parts, checksum.digest()])


class SectionReader:
    """Reads consecutive sections, and raises `CorruptDataError` if one extends past the end of `data`."""

    def __init__(self, data: memoryview) -> None:
        self.remaining = data

    def read_array(self, dtype: Any, row_count: int, width: int = 1) -> np.ndarray:
        size = np.dtype(dtype).itemsize * row_count * width
        if size > len(self.remaining):
            raise CorruptDataError(f"a section needs {size:,} bytes, but only {len(self.remaining):,} remain")
        section, self.remaining = self.remaining[:size], self.remaining[size:]
        return np.frombuffer(section, dtype).reshape(row_count, width)

    def read_integer(self, dtype: Any) -> int:
        return int(self.read_array(dtype, 1).item())

    def read_tables(self, tables: Tables, width: int, dense_mask: int = 0) -> None:
        table_mask, contents = self.read_integer(np.uint64), []
        if table_mask >> len(tables.lengths) or dense_mask & ~table_mask:
            raise CorruptDataError(f"invalid table mask {table_mask:#x}")
        for number, length in enumerate(tables.lengths):
            if dense_mask >> number & 1:
                contents.append((number, slice(None), self.read_array(tables.rows.dtype, length, width)))
            elif table_mask >> number & 1:
                bitmap = self.read_array(np.uint8, -(-length // 8))
                nonzero_rows: Any = np.flatnonzero(np.unpackbits(bitmap, count=length, bitorder="little"))
                contents.append(
                    (number, nonzero_rows, self.read_array(tables.rows.dtype, len(nonzero_rows), width))
                )
        tables.allocate_tables(table_mask)
        for number, nonzero_rows, rows in contents:
            tables.get_table(number)[nonzero_rows, :width] = rows

    def read_items(self, word_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the payloads, tags and counts of a list of items."""
        items = self.read_array(np.uint64, self.read_integer(np.uint32), 2 + word_count)
        counts = items[:, 0].astype(np.int64)
        if not ((counts != 0) & (counts > -(2**62)) & (counts < 2**62)).all():
            raise CorruptDataError("an item has a count of 0 or beyond ±2^62")
        return items[:, 2:].copy(), items[:, 1].copy(), counts

    def read_kset(self, settings: Settings) -> KSet:
        kset = KSet(settings)
        self.read_tables(kset, PAYLOAD + settings.payload_words, PLAIN_TABLES)
        if kset.rows.max() >= PRIME:
            raise CorruptDataError("a bucket holds a value that is not below the modulus")
        return kset


def _parse_settings(reader: SectionReader) -> Settings:
    text = reader.read_array(np.uint8, reader.read_integer(np.uint32)).tobytes()
    options = json.loads(text)
    if not isinstance(options, dict) or "dim" not in options:
        raise CorruptDataError("the settings are not a JSON object with the key 'dim'")
    if unknown := options.keys() - {field.name for field in fields(Settings)}:
        raise CorruptDataError(f"unknown setting {min(unknown)!r}, which may need a newer release")
    return create_settings(**options)


def _parse_state(reader: SectionReader, settings: Settings) -> tuple[SketchState, int]:
    count = reader.read_integer(np.int64)
    state = _parse_strata(reader, settings) if settings.method == "strata" else _parse_cells(reader, settings)
    return state, count


def _parse_cells(reader: SectionReader, settings: Settings) -> CellState:
    state = CellState(settings)
    for _ in range(reader.read_integer(np.uint32)):
        number = reader.read_integer(np.int32)
        if number not in state.kset_numbers or number <= max(state.ksets, default=number - 1):
            raise CorruptDataError(f"K-set number {number} is out of range or out of order")
        if len(cells := state.grids.create_items(*reader.read_items(state.grids.layout.payload_words))):
            state.restore_kset(number, cells)
        else:
            state.ksets[number].kset = kset = reader.read_kset(state.ksets[number].layout)
            if kset.allocated_mask != PLAIN_TABLES:
                raise CorruptDataError(f"K-set {number} has level tables")
    return state


def _parse_strata(reader: SectionReader, settings: Settings) -> SampledState:
    state = SampledState(settings)
    words, tags, counts = reader.read_items(settings.payload_words)
    validate_stored_points(words, settings)

    for _ in range(reader.read_integer(np.uint32)):
        number, heavy_hitters = reader.read_integer(np.int32), HeavyHitterCounters(settings)
        if number not in STRATA or number <= max(state.strata, default=number - 1):
            raise CorruptDataError(f"stratum number {number} is out of range or out of order")
        kset = reader.read_kset(settings)
        reader.read_tables(heavy_hitters, heavy_hitters.rows.shape[1])
        state.strata[number] = Stratum((kset, heavy_hitters))
    if state.strata:
        reader.read_tables(state.cell_counters, state.cell_counters.rows.shape[1])
    elif reader.read_integer(np.uint64):
        raise CorruptDataError("there are cell counters but no saturated strata")
    RedoLog(state.add_items(words, tags, counts)).replay()
    return state


def deserialize_state(data: bytes) -> tuple[SketchState, int]:
    """Return the state in `data`, and its number of insertions minus deletions.

    Raises:
        CorruptDataError: `data` is truncated, fails its checksum or has an unknown format.
    """
    return read_container(data, MAGIC, VERSION, _parse_state)


def read_container[T](
    data: bytes, magic: bytes, expected_version: int, parse_sections: Callable[[SectionReader, Settings], T]
) -> T:
    """Verify the output of `write_container`, and return what `parse_sections` reads from its sections.

    Raises:
        CorruptDataError: `data` is truncated, fails its checksum or has an unknown format.
    """
    view, class_name = memoryview(data), _CLASS_NAMES[magic]
    if not magic.startswith(prefix := bytes(view[: len(magic)])):
        if other_name := _CLASS_NAMES.get(prefix):
            raise CorruptDataError(f"this is a {other_name}, not a {class_name}: use {other_name}.load")
        raise CorruptDataError(
            f"this is not a sketch: expected the output of {class_name}.save or {class_name}.to_bytes"
        )
    if len(view) < _HEADER.size + _CHECKSUM_BYTES:
        raise CorruptDataError(f"the sketch is truncated, at {len(view)} bytes: {_REMEDY}")
    _, version, length = _HEADER.unpack_from(view)
    if version != expected_version:
        raise CorruptDataError(
            f"the sketch has format version {version}, but this release reads version {expected_version}: "
            "upgrade streamproc"
        )
    if len(view) != length:
        description = "is truncated" if len(view) < length else "is too long"
        raise CorruptDataError(
            f"the sketch {description}, with {len(view):,} bytes instead of {length:,}: {_REMEDY}"
        )
    if mmh3.mmh3_x64_128_digest(view[:-_CHECKSUM_BYTES]) != view[-_CHECKSUM_BYTES:]:
        raise CorruptDataError(f"the sketch is damaged, as its checksum does not match: {_REMEDY}")
    try:
        reader = SectionReader(view[_HEADER.size : -_CHECKSUM_BYTES])
        result = parse_sections(reader, _parse_settings(reader))
        if len(reader.remaining):
            raise CorruptDataError(f"{len(reader.remaining):,} unexpected bytes follow the last section")
        return result
    except (ValueError, RecursionError) as error:
        raise CorruptDataError(f"the sketch cannot be read ({error}): {_REMEDY}") from None
