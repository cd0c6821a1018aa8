"""The backup file, format 1. Numbers are little-endian.

    "SPBACKUP" | version u16 | blocks | `BackupManifest` as JSON | manifest size u64 | SHA-256 of all the above

Each block is one Zstandard frame, and the manifest holds its position. The blocks of a shard depend on the mode:

    events  one block: the serialised sketch
    table   the live rows, in the format of `pipeline.modes.index_blocks`
    window  MessagePack arrays of `WindowRecord`: the Kafka records from the window's start on

The field names of the structs in this module are stored keys.
"""

import hashlib
import os
import struct
from collections.abc import Iterable, Iterator
from compression import zstd
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec

from streamproc.checkpoint import CheckpointHeader, StreamIdentity
from streamproc.config import Config
from streamproc.errors import UserError

MAGIC, VERSION = b"SPBACKUP", 1
COMPRESSION_LEVEL = 1
_PREFIX = struct.Struct("<8sH")
_MANIFEST_SIZE = struct.Struct("<Q")
_DIGEST_BYTES = 32
_READ_BYTES = 1 << 20


class BlockRange(NamedTuple):
    offset: int
    size: int


class ShardEntry(msgspec.Struct, frozen=True):
    """One shard, as of the offsets in `header`.

    Attributes:
        header: The shard's identity, offsets and count of rejected records.
        blocks: The shard's contents.
        count: The number of live points, or for a window the number of records.
        index_metadata: In table mode, the state of the index other than its rows.
    """

    header: CheckpointHeader
    blocks: list[BlockRange]
    count: int
    index_metadata: bytes = b""


class RecordAnchor(msgspec.Struct, frozen=True):
    """Identifies the last records that a backup covers in one partition, whatever their offsets.

    Attributes:
        timestamp: The Kafka timestamp of the first of those records, in Unix milliseconds. It is None for a
            window with `[records] timestamp`, whose records need not keep their Kafka timestamps.
        digests: A hash of the key, the value and, unless `timestamp` is None, the timestamp of each, in order.
    """

    timestamp: int | None
    digests: list[str]


class WindowRecord(NamedTuple):
    timestamp: int
    partition: int
    offset: int
    key: bytes | None
    value: bytes | None
    headers: list[tuple[str, bytes | None]] | None


class BackupManifest(msgspec.Struct, frozen=True):
    """Describes a backup. It holds nothing from [kafka], [schema_registry] or [web].

    Attributes:
        created_at: A Unix time. The backup covers every event that was committed before it.
        settings: The result of `list_state_settings`, to name a setting that differs.
        record_fingerprint: A hash of the settings that determine a table's stored rows.
        partition_count: The number of partitions of the events topic.
        shards: All shards, in order.
        anchors: By partition. A partition has none if its last records were deleted or are not distinctive.
        clusterings: Blocks of JSON Lines: the last record of the sequence, or of each key's sequence.
    """

    created_at: float
    settings: dict[str, Any]
    record_fingerprint: str
    partition_count: int
    shards: list[ShardEntry]
    anchors: dict[int, RecordAnchor]
    clusterings: list[BlockRange]

    @property
    def identity(self) -> StreamIdentity:
        """The identity of the stream that was backed up."""
        return self.shards[0].header.lineage

    @property
    def offsets(self) -> dict[int, int]:
        """The next offset to read in that stream's events topic, by partition."""
        saved = dict(item for shard in self.shards for item in shard.header.offsets.items())
        return dict.fromkeys(range(self.partition_count), 0) | saved

    @property
    def count(self) -> int:
        """The sum of the shards' counts. Unmatched deletions cannot make it negative."""
        return max(0, sum(shard.count for shard in self.shards))


def list_state_settings(config: Config) -> dict[str, Any]:
    """Return the JSON values of the settings that stored state depends on, by name. Defaults are omitted."""
    general = {
        "mode": config.mode,
        "key_by": config.key_by,
        "[schema_registry]": bool(config.schema_registry),
    }
    settings = {name: value for name, value in general.items() if value}
    for table, values in (("points", config.points), ("records", config.records)):
        settings |= {f"[{table}] {name}": value for name, value in msgspec.to_builtins(values).items()}
    settings.pop("[records] protobuf_descriptor", None)  # a local path
    return dict(msgspec.json.decode(msgspec.json.encode(settings)))


class BackupWriter:
    """Writes a backup to `file` in one pass. It is incomplete until `write_manifest` has returned."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._digest = hashlib.sha256()
        self._size = 0
        self._append_bytes(_PREFIX.pack(MAGIC, VERSION))

    def write_blocks(self, blocks: Iterable[bytes]) -> list[BlockRange]:
        """Append `blocks`, holding one at a time, and return their positions."""
        return [self._append_bytes(zstd.compress(block, COMPRESSION_LEVEL)) for block in blocks]

    def write_manifest(self, manifest: BackupManifest) -> None:
        """Append `manifest` and the checksum."""
        self._append_bytes(_MANIFEST_SIZE.pack(self._append_bytes(msgspec.json.encode(manifest)).size))
        self._file.write(self._digest.digest())

    def _append_bytes(self, data: bytes) -> BlockRange:
        self._file.write(data)
        self._digest.update(data)
        self._size += len(data)
        return BlockRange(self._size - len(data), len(data))


class BackupReader:
    """A backup whose checksum has been verified. `name` identifies the seekable `file` in messages.

    Attributes:
        manifest: The backup's description.
        digest: The hexadecimal checksum, which identifies the backup.

    Raises:
        UserError: `file` is not a backup, is damaged, or has a newer format.
    """

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self.name = file, name
        trailer_offset = file.seek(0, os.SEEK_END) - _DIGEST_BYTES - _MANIFEST_SIZE.size
        prefix = self._read_range(0, _PREFIX.size)
        if not prefix.startswith(MAGIC):
            raise UserError(
                f"{name} is not a backup, or is damaged: it starts with {prefix[: len(MAGIC)]!r}, not {MAGIC!r}. "
                "Give a file from `streamproc backup`; a sketch is for `streamproc import`"
            )
        self.digest = self._verify_checksum(max(_PREFIX.size, trailer_offset + _MANIFEST_SIZE.size))
        if (version := _PREFIX.unpack(prefix)[1]) != VERSION:
            raise UserError(
                f"{name} has backup format {version}, but this release reads format {VERSION}; upgrade streamproc"
            )
        (size,) = _MANIFEST_SIZE.unpack(self._read_range(trailer_offset, _MANIFEST_SIZE.size))
        with self._translate_errors():
            encoded = self._read_range(max(0, trailer_offset - size), min(size, trailer_offset))
            self.manifest = msgspec.json.decode(encoded, type=BackupManifest)

    def read_blocks(self, ranges: Iterable[BlockRange]) -> Iterator[bytes]:
        """Yield the contents of the blocks at `ranges`."""
        for block_range in ranges:
            with self._translate_errors():
                block = zstd.decompress(self._read_range(*block_range))
            yield block

    def _read_range(self, offset: int, size: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(size)

    def _verify_checksum(self, size: int) -> str:
        digest = hashlib.sha256()
        for offset in range(0, size, _READ_BYTES):
            digest.update(self._read_range(offset, min(_READ_BYTES, size - offset)))
        if self._read_range(size, _DIGEST_BYTES) != digest.digest():
            raise UserError(
                f"{self.name} is damaged or truncated: its SHA-256 checksum does not match its contents. "
                "Use another copy, or another backup"
            )
        return digest.hexdigest()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (msgspec.DecodeError, UnicodeDecodeError, zstd.ZstdError) as error:
            raise UserError(f"{self.name} is damaged: {error}. Use another copy, or another backup") from None


@contextmanager
def open_backup(path: Path) -> Iterator[BackupReader]:
    """Open and verify the backup at `path`. Raises `UserError` if it cannot be read."""
    try:
        with path.open("rb") as file:
            yield BackupReader(file, str(path))
    except OSError as error:
        raise UserError(f"cannot restore {path}: {error}") from None
