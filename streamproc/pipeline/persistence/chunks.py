"""A checkpoint as Kafka records: chunks with the keys "HASH/INDEX", followed by a manifest.

The manifest is written after all chunks are acknowledged. A writer that crashes therefore leaves only chunks
that no manifest names, and the records of two writers can interleave.
"""

import hashlib
from collections.abc import Iterator
from typing import Annotated

import msgspec

from streamproc.checkpoint import ChainLink, Checkpoint, CheckpointHeader, decode_checkpoint
from streamproc.errors import CorruptCheckpointError

CHUNK_BYTES = 512 * 1024  # well below a broker's default limit of 1 MB
MANIFEST_KEY = b"manifest"
MAX_PENDING_CHECKPOINTS = 3  # whose chunks are buffered at the same time


type _Offset = Annotated[int, msgspec.Meta(ge=0, lt=2**63 - 1)]


class Manifest(msgspec.Struct, frozen=True, omit_defaults=True):
    """Identifies the chunks of a checkpoint. The field names are stored keys. Version 2 adds the last two."""

    version: int
    sha256: str
    first_offset: _Offset
    header: CheckpointHeader | None = None  # a copy, to compare checkpoints without reading their chunks
    link: ChainLink | None = None  # a copy too
    chain_offset: _Offset | None = None  # of a delta: the `first_offset` of its chain's full checkpoint

    @property
    def full_offset(self) -> int:
        """The first offset that is needed to load the checkpoint."""
        return self.first_offset if self.chain_offset is None else self.chain_offset


def split_into_chunks(data: bytes, digest: str) -> Iterator[tuple[bytes, bytes]]:
    """Yield the key and value of each chunk of `data`, whose hexadecimal SHA-256 is `digest`."""
    for index, start in enumerate(range(0, len(data), CHUNK_BYTES)):
        yield f"{digest}/{index}".encode(), data[start : start + CHUNK_BYTES]


def read_manifest(value: bytes | None) -> Manifest:
    """Parse the value of a manifest record. Raises `CorruptCheckpointError` if it is invalid."""
    try:
        return msgspec.json.decode(value or b"", type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise CorruptCheckpointError(f"invalid manifest: {error}") from None


class ChunkBuffer:
    """Buffers chunks until their manifest arrives."""

    def __init__(self) -> None:
        # By digest and then by index, because another writer may save the same bytes concurrently.
        self._chunks_by_digest: dict[bytes, dict[bytes, bytes]] = {}

    def add_chunk(self, key: bytes | None, value: bytes | None) -> None:
        """Buffer a chunk record, and evict the oldest checkpoint beyond `MAX_PENDING_CHECKPOINTS`."""
        digest, _, index = (key or b"").partition(b"/")
        self._chunks_by_digest.setdefault(digest, {})[index] = value or b""
        if len(self._chunks_by_digest) > MAX_PENDING_CHECKPOINTS:
            del self._chunks_by_digest[next(iter(self._chunks_by_digest))]

    def discard_chunks(self, manifest: Manifest) -> None:
        """Remove the chunks that `manifest` names."""
        self._chunks_by_digest.pop(manifest.sha256.encode(), None)

    def assemble_checkpoint(self, manifest: Manifest, shard: int) -> Checkpoint:
        """Remove the chunks that `manifest` names, and return their checkpoint.

        Raises:
            CorruptCheckpointError: Chunks are missing or altered, or the checkpoint is not of `shard`.
        """
        chunks = self._chunks_by_digest.pop(manifest.sha256.encode(), {})
        data = b"".join(chunks.get(b"%d" % index, b"") for index in range(len(chunks)))
        if hashlib.sha256(data).hexdigest() != manifest.sha256:
            raise CorruptCheckpointError(f"its {len(chunks)} chunks do not match the manifest's SHA-256")
        checkpoint = decode_checkpoint(data)
        if checkpoint.header.shard != shard:
            raise CorruptCheckpointError(f"it belongs to shard {checkpoint.header.shard}, not shard {shard}")
        if checkpoint.link != manifest.link:
            raise CorruptCheckpointError(f"it has {checkpoint.link}, but its manifest has {manifest.link}")
        return checkpoint
