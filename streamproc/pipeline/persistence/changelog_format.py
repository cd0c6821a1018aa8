"""The records of a changelog partition, format 1.

    key "chunk/N"   value: one byte, 1 if the chunk ends a block and else 0, then part of a block of the index
    key "manifest"  value: `ChangelogManifest` as JSON

Chunks are numbered consecutively. Each transaction appends zero or more chunks and then a manifest. Applying the
blocks in the manifest's range of chunks, in order, gives the index at the manifest's offsets. The index defines
the contents of a block, which holds thousands of ids.
"""

from collections.abc import Iterable, Iterator

import msgspec

from streamproc.checkpoint import CheckpointHeader
from streamproc.errors import UserError
from streamproc.pipeline.persistence.chunks import CHUNK_BYTES

VERSION = 1
MANIFEST_KEY = b"manifest"

type ChangelogRecord = tuple[bytes, bytes]  # key and value


class CorruptChangelogError(Exception):
    """Records of a changelog are missing or unreadable."""


class ChangelogManifest(msgspec.Struct, frozen=True):
    """Describes the index as of one transaction. The field names are stored keys.

    Attributes:
        version: The format version.
        header: The shard's identity and its offsets in the events topic.
        record_fingerprint: A hash of the settings that determine the stored rows.
        index_metadata: The state of the index other than its rows.
        first_chunk: The number of the first chunk that is needed.
        end_chunk: The number after that of the last chunk.
        first_offset: An offset at or before `first_chunk`. Earlier records can be deleted.
        snapshot_bytes: The size of the last snapshot.
        changed_at: The Unix time of the first change after the last snapshot, or None if there is none.
    """

    version: int
    header: CheckpointHeader
    record_fingerprint: str
    index_metadata: bytes
    first_chunk: int
    end_chunk: int
    first_offset: int
    snapshot_bytes: int
    changed_at: float | None


class _Versioned(msgspec.Struct):
    version: int


def decode_manifest(value: bytes | None) -> ChangelogManifest:
    """Parse the value of a manifest record.

    Raises:
        CorruptChangelogError: `value` is not a manifest.
        UserError: The format version is not supported.
    """
    try:
        if (version := msgspec.json.decode(value or b"", type=_Versioned).version) != VERSION:
            raise UserError(
                f"a changelog has format {version}, but this release reads format {VERSION}; upgrade streamproc"
            )
        return msgspec.json.decode(value or b"", type=ChangelogManifest)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise CorruptChangelogError(f"invalid manifest: {error}") from None


def _format_chunk_key(number: int) -> bytes:
    return b"chunk/%d" % number


def split_blocks(blocks: Iterable[bytes], first_chunk: int) -> Iterator[ChangelogRecord]:
    """Yield the chunk records of `blocks`, numbered from `first_chunk`."""
    number = first_chunk
    for block in blocks:
        for start in range(0, len(block), CHUNK_BYTES):
            end = start + CHUNK_BYTES
            yield _format_chunk_key(number), bytes([end >= len(block)]) + block[start:end]
            number += 1


def assemble_blocks(records: Iterable[ChangelogRecord], manifest: ChangelogManifest) -> Iterator[bytes]:
    """Yield the blocks that `manifest` names, from the `records` between its `first_offset` and itself.

    Raises:
        CorruptChangelogError: A chunk is missing or out of order.
    """
    number, parts = manifest.first_chunk, []
    for key, value in records:
        if key == MANIFEST_KEY:
            continue
        if key != _format_chunk_key(number) or not value:
            raise CorruptChangelogError(f"expected chunk {number}, but found the key {key[:40]!r}")
        number += 1
        parts.append(memoryview(value)[1:])
        if value[0]:
            yield b"".join(parts)
            parts.clear()
    if number != manifest.end_chunk:
        raise CorruptChangelogError(f"the chunks end at {number}, but {manifest.end_chunk} is expected")
