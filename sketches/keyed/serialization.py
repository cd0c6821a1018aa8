"""The byte format of a keyed sketch. Numbers are little-endian.

    "SPKEYSET" | u16 version | u64 total length | u32 n | n bytes of JSON: the settings
    u32 m | m times (u64 key length, u64 entry length, u64 kind), in ascending order of key
    the m keys, as UTF-8
    the m entries: for kind 0 a block (see `sketches.keyed.blocks`), and for kind 1 the bytes of a `Sketch`
    16 bytes: MurmurHash3 x64 128 of all the above

Equal contents give equal bytes, unless a key was once too large for a block and has since shrunk.
"""

import struct
from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from sketches.dynamic.decoding import validate_stored_points
from sketches.dynamic.settings import Settings
from sketches.errors import CorruptDataError
from sketches.keyed import blocks
from sketches.keyed.entries import Entry, EntryCodec
from sketches.limits import MAX_KEY_BYTES
from sketches.serialization import (
    KEYED_MAGIC,
    SectionReader,
    read_container,
    write_container,
)
from sketches.sketch import Sketch

VERSION = 1


def serialize_entries(entries: Mapping[str, Entry], settings: Settings) -> bytes:
    """Return the bytes of non-empty `entries`."""
    keys = sorted(entries)
    texts, values = list(map(str.encode, keys)), list(map(entries.__getitem__, keys))
    contents = [entry if isinstance(entry, bytes) else entry.to_bytes() for entry in values]
    kinds = np.array([isinstance(entry, Sketch) for entry in values], np.int64)
    directory = np.stack([blocks.get_lengths(texts), blocks.get_lengths(contents), kinds], axis=1)
    sections = [struct.pack("<I", len(keys)), directory, b"".join(texts), *contents]
    return write_container(KEYED_MAGIC, VERSION, settings, sections)


def deserialize_entries(data: bytes) -> tuple[dict[str, Entry], Settings]:
    """Return the entries and settings in `data`.

    Raises:
        CorruptDataError: `data` is truncated, fails its checksum or has an unknown format.
    """
    return read_container(data, KEYED_MAGIC, VERSION, _parse_entries)


def _read_buffers(reader: SectionReader, lengths: np.ndarray) -> list[bytes]:
    section = reader.read_array(np.uint8, sum(lengths.tolist())).ravel()
    return blocks.split_buffer(section, blocks.compute_offsets(lengths.astype(np.int64)))


def _parse_entries(reader: SectionReader, settings: Settings) -> tuple[dict[str, Entry], Settings]:
    key_lengths, lengths, kinds = reader.read_array(np.uint64, reader.read_integer(np.uint32), 3).T
    if (
        (key_lengths > MAX_KEY_BYTES) | (kinds > 1) | (lengths == 0) | ((kinds == 0) & (lengths % 8 > 0))
    ).any():
        raise CorruptDataError("the key directory has an invalid length or kind")
    keys = list(map(bytes.decode, _read_buffers(reader, key_lengths)))
    if any(left >= right for left, right in pairwise(keys)):
        raise CorruptDataError("the keys are not in strictly ascending order")
    codec, contents = EntryCodec(settings), _read_buffers(reader, lengths)
    entries: dict[str, Entry] = dict(zip(keys, contents, strict=True))
    for index in np.flatnonzero(kinds).tolist():
        entries[keys[index]] = sketch = Sketch.from_bytes(contents[index])
        codec.settings.require_equal(sketch.settings)
        contents[index] = b""
    for chunk in blocks.iterate_chunks(blocks.get_lengths(contents)):
        _validate_blocks(contents[chunk], codec)
    return entries, settings


def _validate_blocks(stored_blocks: list[bytes], codec: EntryCodec) -> None:
    rows = blocks.unpack_blocks(stored_blocks, codec.settings.payload_words)
    words, _, counts = blocks.split_lanes(rows.rows)
    validate_stored_points(np.ascontiguousarray(words), codec.settings)
    if not ((counts > -(2**62)) & (counts < 2**62)).all():
        raise CorruptDataError("an item has a count beyond ±2^62")
    if codec.add_rows([b""] * len(stored_blocks), rows) != stored_blocks:
        raise CorruptDataError("a key's items are not in canonical form")
