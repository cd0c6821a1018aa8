"""Checkpoints on the state topic, which has one partition for each shard.

Writers are not fenced, because every complete checkpoint is valid. But a worker that has lost its shard may
write an older checkpoint last. So the newest checkpoint is the one with the most progress, and a writer that is
behind deletes no records.

A delta is valid only while its chain is retained. Records are therefore deleted only below a full checkpoint. A
writer that finds another's records after its own starts a new chain, as the other may have deleted the old one.
"""

import hashlib
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice

import msgspec
from confluent_kafka import Consumer
from confluent_kafka.admin import AdminClient

from streamproc.checkpoint import (
    KEYED_VERSION,
    UNKEYED_VERSION,
    BrokenChainError,
    ChainLink,
    Checkpoint,
    CheckpointHeader,
    encode_checkpoint,
)
from streamproc.config import Config
from streamproc.errors import CorruptCheckpointError
from streamproc.kafka import connection
from streamproc.kafka.history import describe_state_reset, trim_partition
from streamproc.kafka.producer import RecordProducer
from streamproc.kafka.scan import fetch_watermarks, open_scan_consumer, scan_backward, scan_forward
from streamproc.pipeline.persistence.chunks import (
    CHUNK_BYTES,
    MANIFEST_KEY,
    ChunkBuffer,
    Manifest,
    read_manifest,
    split_into_chunks,
)

log = logging.getLogger(__name__)

COMPARED_MANIFESTS = 4  # a worker detects the loss of a shard before it has written this many checkpoints
QUEUE_KBYTES = 32 << 10


class TopicStore:
    """A `CheckpointStore` on the state topic of `config`. Its methods can raise `KafkaException`."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._topic = config.topics.state
        self.location = f"the topic {self._topic}"
        # All by shard.
        self._checkpoint_offsets: dict[int, int] = {}  # the start of the last checkpoint known to be valid
        self._full_offsets: dict[int, int] = {}  # the start of that checkpoint's chain
        self._known_end_offsets: dict[
            int, int
        ] = {}  # the partition's end, unless another process has written
        self._next_links: dict[int, ChainLink] = {}  # the delta that can be saved next, if any
        self._other_writers_progress: dict[int, tuple[float, ...]] = {}

    @cached_property
    def _producer(self) -> RecordProducer:
        settings = {"compression.type": "lz4", "queue.buffering.max.kbytes": QUEUE_KBYTES}
        return RecordProducer(self._config, settings)

    @cached_property
    def _admin(self) -> AdminClient:
        return connection.create_admin_client(self._config)

    def save(self, checkpoint: Checkpoint) -> None:
        header, link, data = checkpoint.header, checkpoint.link, encode_checkpoint(checkpoint)
        shard, digest = header.shard, hashlib.sha256(data).hexdigest()
        next_link, known_end_offset = self._next_links.pop(shard, None), self._known_end_offsets.get(shard, 0)
        if checkpoint.is_delta and link != next_link:
            raise BrokenChainError(f"the delta has {link}, but {self.location} expects {next_link}")
        first_offset = self._producer.write_records(self._topic, shard, split_into_chunks(data, digest))
        if checkpoint.is_delta and first_offset != known_end_offset:
            raise BrokenChainError(f"another process has written to partition {shard} of {self._topic}")
        chain_offset = self._full_offsets[shard] if checkpoint.is_delta else None
        version = UNKEYED_VERSION if link is None else KEYED_VERSION
        manifest = msgspec.json.encode(Manifest(version, digest, first_offset, header, link, chain_offset))
        manifest_offset = self._producer.write_records(self._topic, shard, [(MANIFEST_KEY, manifest)])
        is_contiguous = manifest_offset == first_offset + math.ceil(len(data) / CHUNK_BYTES)
        if not checkpoint.is_delta:
            self._trim_old_checkpoints(
                header, is_only_writer=is_contiguous and first_offset == known_end_offset
            )
            self._full_offsets[shard] = first_offset
        elif not is_contiguous:
            raise BrokenChainError(f"another process is writing to partition {shard} of {self._topic}")
        self._checkpoint_offsets[shard], self._known_end_offsets[shard] = first_offset, manifest_offset + 1
        if link is not None and is_contiguous:
            self._next_links[shard] = link.get_successor()

    def load(self, shard: int) -> Checkpoint | None:
        """Return the newest valid checkpoint of `shard` unparsed. See `CheckpointStore.load_newest`."""
        return self.load_newest(shard, lambda checkpoint: checkpoint)

    def load_newest[T](self, shard: int, parse: Callable[[Checkpoint], T]) -> T | None:
        errors: list[str] = []
        header: CheckpointHeader | None = None
        for state in (
            self._other_writers_progress,
            self._checkpoint_offsets,
            self._full_offsets,
            self._next_links,
        ):
            state.pop(shard, None)
        with open_scan_consumer(self._config) as consumer:
            scanned_from = None
            # If the shard's owner saves and trims during a scan, scan again to find its newer checkpoints.
            while (watermarks := fetch_watermarks(consumer, self._topic, shard))[0] != scanned_from:
                scanned_from, self._known_end_offsets[shard] = watermarks
                errors.clear()
                chains: dict[str, list[Checkpoint]] = {}  # by chain id, so that each is read once
                for offset, manifest in _sort_by_progress(self._scan_manifests(consumer, shard, errors)):
                    header = header or manifest.header
                    try:
                        if manifest.link is not None and manifest.link.index > 0:
                            parsed = parse(self._read_delta(consumer, shard, manifest, chains))
                        else:
                            parsed = parse(self._read_checkpoint(consumer, shard, manifest, offset))
                    except CorruptCheckpointError as error:
                        self._record_corruption(offset, error, errors)
                    else:
                        self._checkpoint_offsets[shard] = manifest.first_offset
                        self._full_offsets[shard] = manifest.full_offset
                        return parsed
        if errors:
            raise CorruptCheckpointError(
                f"every checkpoint of shard {shard} in {self.location} is corrupt ({errors[0]}). "
                f"{self.describe_reset(header)}"
            )
        return None

    def describe_reset(self, header: CheckpointHeader | None) -> str:
        return describe_state_reset(self._config, header)

    def get_checkpoint_offset(self, shard: int) -> int:
        """Return the first offset of the checkpoint of `shard` that was last loaded or saved, or else 0."""
        return self._checkpoint_offsets.get(shard, 0)

    def _scan_manifests(
        self, consumer: Consumer, shard: int, errors: list[str]
    ) -> Iterator[tuple[int, Manifest]]:
        for record in scan_backward(consumer, self._topic, shard):
            if record.key() == MANIFEST_KEY:
                offset = record.offset() or 0
                try:
                    yield offset, read_manifest(record.value())
                except CorruptCheckpointError as error:
                    self._record_corruption(offset, error, errors)

    def _record_corruption(self, offset: int, error: CorruptCheckpointError, errors: list[str]) -> None:
        log.warning("Skipping the checkpoint at offset %s of %s: %s", offset, self._topic, error)
        errors.append(str(error))

    def _read_checkpoint(
        self, consumer: Consumer, shard: int, manifest: Manifest, end_offset: int
    ) -> Checkpoint:
        buffer, key_prefix = ChunkBuffer(), f"{manifest.sha256}/".encode()
        for record in scan_forward(
            consumer, self._topic, shard, manifest.first_offset, end_offset, skip_unreadable=True
        ):
            if (record.key() or b"").startswith(key_prefix):
                buffer.add_chunk(record.key(), record.value())
        return buffer.assemble_checkpoint(manifest, shard)

    def _read_delta(
        self, consumer: Consumer, shard: int, manifest: Manifest, chains: dict[str, list[Checkpoint]]
    ) -> Checkpoint:
        """Return the delta of `manifest` with its predecessors, and cache its chain in `chains`."""
        assert manifest.link is not None
        chain_id, index = manifest.link.chain_id, manifest.link.index
        if chain_id not in chains:
            chains[chain_id] = self._read_chain(consumer, shard, chain_id, manifest.full_offset)
        if index >= len(chain := chains[chain_id]):
            raise CorruptCheckpointError(f"checkpoint {len(chain)} of its chain is missing or corrupt")
        return chain[index]._replace(predecessors=tuple(chain[:index]))

    def _read_chain(
        self, consumer: Consumer, shard: int, chain_id: str, start_offset: int
    ) -> list[Checkpoint]:
        """Return the checkpoints of a chain, up to the first that is missing or corrupt."""
        chain: list[Checkpoint] = []
        buffer, end_offset = ChunkBuffer(), self._known_end_offsets[shard]
        for record in scan_forward(
            consumer, self._topic, shard, start_offset, end_offset, skip_unreadable=True
        ):
            if record.key() != MANIFEST_KEY:
                buffer.add_chunk(record.key(), record.value())
                continue
            with suppress(CorruptCheckpointError):
                manifest = read_manifest(record.value())
                if manifest.link == ChainLink(chain_id, len(chain)):
                    chain.append(buffer.assemble_checkpoint(manifest, shard))
                buffer.discard_chunks(manifest)
        return chain

    def _trim_old_checkpoints(self, header: CheckpointHeader, is_only_writer: bool) -> None:
        """After a full checkpoint with `header`, delete what precedes the previous one, which is the fallback."""
        shard = header.shard
        if (previous_offset := self._full_offsets.get(shard)) is None:
            return
        progress = self._other_writers_progress.get(shard, (0, 0))
        if not is_only_writer and (newest := TopicStore(self._config).load(shard)):
            progress = self._other_writers_progress[shard] = max(progress, newest.header.progress)
        if previous_offset and header.progress >= progress:
            trim_partition(self._admin, self._topic, shard, previous_offset)  # a later save retries


def _sort_by_progress(manifests: Iterator[tuple[int, Manifest]]) -> Iterator[tuple[int, Manifest]]:
    """Yield the first `COMPARED_MANIFESTS` in order of descending progress, and then the others."""
    latest = list(islice(manifests, COMPARED_MANIFESTS))
    identity = next((manifest.header.lineage for _, manifest in latest if manifest.header), None)

    def get_progress(entry: tuple[int, Manifest]) -> tuple[float, ...]:
        header = entry[1].header
        return header.progress if header and header.lineage == identity else (-1, -1)

    yield from sorted(latest, key=get_progress, reverse=True)
    yield from manifests
