"""The checkpoint format: a shard's sketch together with the offsets that it covers.

    "SPCK" | version u16 | header size u32 | CRC-32 of the rest u32 | header as JSON | sketch

Numbers are little-endian. The field names of the structs in this module are stored keys. A reader ignores
unknown keys, so an optional field can be added without a new version.

Version 1 holds a `Sketch`, and its JSON is a `CheckpointHeader`. Version 2 holds a `KeyedSketch`, and its JSON is
a `_KeyedHeader`. Checkpoints of version 2 form chains: a full checkpoint, followed by deltas that each hold only
the keys that have changed since the preceding checkpoint. A chain has a random id and exactly one writer, so a
delta is never applied to another writer's state.
"""

import struct
import zlib
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Annotated, NamedTuple

import msgspec

from streamproc.errors import CorruptCheckpointError, UserError
from streamproc.protocol import Offsets

MAGIC = b"SPCK"
UNKEYED_VERSION, KEYED_VERSION = 1, 2
_PREFIX = struct.Struct("<4sHII")


class StreamIdentity(msgspec.Struct, frozen=True):
    """The topic and the settings that a sketch was built from. Without a broker the ids are empty."""

    fingerprint: str
    shards: int = 1
    cluster_id: str = ""
    topic_id: str = ""
    window: float = 0.0  # seconds; a different length is not a conflict, because the window is read again

    def find_conflict(self, saved: StreamIdentity) -> str | None:
        """Return the reason why state with the identity `saved` cannot be resumed, or None if it can."""
        if saved.cluster_id != self.cluster_id:
            return "it was written on another Kafka cluster"
        if saved.topic_id != self.topic_id:
            return "the events topic has been deleted and created again since it was written"
        if saved.shards != self.shards:
            return f"it was written with shards = {saved.shards}"
        if saved.fingerprint != self.fingerprint:
            return "it was written with another mode or other settings under [points] or [records]"
        return None


class WindowState(msgspec.Struct, frozen=True, omit_defaults=True):
    """The start of a shard's window.

    Attributes:
        tails: The offset of the first record that has not expired, by partition.
        due: The Unix time before which no record expires, or None if the window is empty.
        short_until: If not 0, the Unix time until which the window may lack records that Kafka deleted.
        indexed: Whether the shard keeps its live rows in an index. `tails` are then only lower bounds.
    """

    tails: Offsets
    due: float | None
    short_until: float = 0.0
    indexed: bool = False


class CheckpointHeader(msgspec.Struct, frozen=True, omit_defaults=True):
    """Everything in a checkpoint except the sketch.

    Attributes:
        lineage: The identity of the stream.
        shard: The shard number.
        offsets: The next offset to read, by partition.
        rejected: The number of rejected records below `offsets`.
        span: In window mode, the start of the window.
        partitioners: In table mode, the partitioners and key prefix that match all applied records.
        uncompactable: In table mode, whether compacting the topic would change the result of a replay.
        key_schema: In table mode, the Schema Registry schema in the keys, "" if there is none, or None
            if it is unknown.
        start_offsets: In table mode, the offsets at which the index started to read. The default is 0.
        cutoff: With expiry by event time, the Unix time up to which records have expired.
        import_id: The random id of the `import` or `restore` that the state descends from, if that supplied
            points from outside the events topic. A replay cannot rebuild such a state.
    """

    lineage: StreamIdentity
    shard: int
    offsets: Offsets
    rejected: int
    span: WindowState | None = None
    partitioners: list[str] | None = None
    uncompactable: bool = False
    key_schema: str | None = None
    start_offsets: Offsets = {}
    cutoff: float | None = None
    import_id: str | None = None

    @property
    def progress(self) -> tuple[float, ...]:
        """A sort key that orders the checkpoints of one shard and identity from oldest to newest."""
        expiry = (sum(self.span.tails.values()), self.span.due or 0) if self.span else ()
        return sum(self.offsets.values()), len(self.offsets), self.cutoff or 0.0, *expiry


class ChainLink(msgspec.Struct, frozen=True):
    """The position of a keyed checkpoint in its chain. The full checkpoint has index 0."""

    chain_id: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{32}$")]
    index: Annotated[int, msgspec.Meta(ge=0)]

    def get_successor(self) -> ChainLink:
        """Return the link of the next delta."""
        return ChainLink(self.chain_id, self.index + 1)


class BrokenChainError(Exception):
    """A store cannot guarantee that it holds the predecessors of a delta. Save a full checkpoint instead."""


class Checkpoint(NamedTuple):
    """A header and the serialised sketch that it describes.

    Attributes:
        header: Describes the whole shard, also in a delta.
        sketch: The serialised sketch. In a delta, it holds only the changed keys that are not empty.
        link: The position in a chain, or None if the stream has no keys.
        removed_keys: In a delta, the changed keys that are now empty.
        predecessors: In a delta that a store has loaded, the earlier checkpoints of its chain, in order.
    """

    header: CheckpointHeader
    sketch: bytes
    link: ChainLink | None = None
    removed_keys: tuple[str, ...] = ()
    predecessors: Sequence[Checkpoint] = ()

    @property
    def is_delta(self) -> bool:
        """Whether the checkpoint is incomplete without its predecessors."""
        return self.link is not None and self.link.index > 0


class _KeyedHeader(msgspec.Struct, frozen=True):
    header: CheckpointHeader
    link: ChainLink
    removed_keys: tuple[str, ...]


def encode_checkpoint(checkpoint: Checkpoint) -> bytes:
    """Return `checkpoint` in the stored format."""
    if checkpoint.link is None:
        version, header = UNKEYED_VERSION, msgspec.json.encode(checkpoint.header)
    else:
        keyed_header = _KeyedHeader(checkpoint.header, checkpoint.link, checkpoint.removed_keys)
        version, header = KEYED_VERSION, msgspec.json.encode(keyed_header)
    checksum = zlib.crc32(checkpoint.sketch, zlib.crc32(header))
    return b"".join([_PREFIX.pack(MAGIC, version, len(header), checksum), header, checkpoint.sketch])


def decode_checkpoint(data: bytes) -> Checkpoint:
    """Parse the output of `encode_checkpoint`.

    Raises:
        CorruptCheckpointError: `data` is truncated or altered. An older checkpoint can be used instead.
        UserError: The format version is newer than this release supports.
    """
    if len(data) < _PREFIX.size or not data.startswith(MAGIC):
        raise CorruptCheckpointError(
            f"invalid checkpoint prefix: expected {_PREFIX.size} bytes starting with {MAGIC!r}, "
            f"got {data[: _PREFIX.size]!r}"
        )
    _, version, header_size, stored_checksum = _PREFIX.unpack_from(data)
    body = memoryview(data)[_PREFIX.size :]
    if (checksum := zlib.crc32(body)) != stored_checksum:
        raise CorruptCheckpointError(
            f"checksum mismatch: stored {stored_checksum:08x}, computed {checksum:08x}"
        )
    if version not in (UNKEYED_VERSION, KEYED_VERSION):
        raise UserError(
            f"a checkpoint has format {version}, but this release reads formats {UNKEYED_VERSION} and "
            f"{KEYED_VERSION}; upgrade streamproc"
        )
    header_json, sketch = body[:header_size], bytes(body[header_size:])
    try:
        if version == UNKEYED_VERSION:
            return Checkpoint(msgspec.json.decode(header_json, type=CheckpointHeader), sketch)
        keyed_header = msgspec.json.decode(header_json, type=_KeyedHeader)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise CorruptCheckpointError(f"invalid checkpoint header: {error}") from None
    return Checkpoint(keyed_header.header, sketch, keyed_header.link, keyed_header.removed_keys)


def select_shard_offsets(offsets: Mapping[int, int], shard_number: int, shard_count: int) -> dict[int, int]:
    """Return the `offsets` of the partitions that one shard reads."""
    return {
        partition: offset for partition, offset in offsets.items() if partition % shard_count == shard_number
    }


def find_lagging_partition(
    offsets: Mapping[int, int], required_offsets: Mapping[int, int] | None
) -> int | None:
    """Return a partition in which `offsets` is below `required_offsets`, or None if there is none."""
    required = (required_offsets or {}).items()
    return next((partition for partition, offset in required if offsets.get(partition, 0) < offset), None)


def describe_missing_history(header: CheckpointHeader, first_offsets: Mapping[int, int]) -> str | None:
    """Describe the records that a replay would lack although the shard of `header` has read them.

    Args:
        header: The shard's newest checkpoint header.
        first_offsets: The offsets at which the replay would start, by partition.

    Returns:
        A description of the first affected partition, or None if the replay would be complete.
    """
    if header.import_id is not None:
        return f"shard {header.shard} started from an import or a backup, so a replay would lose points"
    for partition in sorted(header.offsets):
        start_offset = header.start_offsets.get(partition, 0)
        if (first_offset := first_offsets.get(partition, 0)) > start_offset:
            return (
                f"partition {partition} now starts at offset {first_offset}, but shard {header.shard} was "
                f"built from offset {start_offset} on, so a replay would lose points"
            )
    return None


def format_incomplete_window_warning(incomplete_until: float) -> str:
    """Return the warning for a window that may be incomplete until the Unix time `incomplete_until`."""
    until = datetime.fromtimestamp(incomplete_until, UTC).isoformat(timespec="seconds")
    return f"until {until}, the window may lack its oldest records, because Kafka has deleted them"
