"""The leader's view of other workers' shards: their newest checkpoints, read on a background thread."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

from confluent_kafka import Consumer, KafkaException, Message, TopicPartition

from sketches import KeyedSketch
from streamproc.checkpoint import Checkpoint, CheckpointHeader, StreamIdentity
from streamproc.config import Config
from streamproc.errors import CorruptCheckpointError, KafkaUnavailableError
from streamproc.kafka import connection
from streamproc.kafka.retry import is_fatal_error
from streamproc.kafka.unreadable import is_unreadable_batch, skip_unreadable_batch
from streamproc.pipeline.modes.restore import is_outdated, restore_shard
from streamproc.pipeline.persistence.chunks import MANIFEST_KEY, ChunkBuffer, Manifest, read_manifest
from streamproc.pipeline.persistence.keyed import KeyedPeerShard
from streamproc.pipeline.persistence.topic_store import TopicStore
from streamproc.snapshot import ShardView

log = logging.getLogger(__name__)

POLL_SECONDS = 0.05
RETRY_SECONDS = 1.0


class PeerReader:
    """A `PeerSource` that follows the state topic of `config`, and accepts checkpoints with `identity`.

    With `skips_outdated`, a checkpoint with other settings counts as absent, because its owner will convert it.
    """

    def __init__(self, config: Config, identity: StreamIdentity, *, skips_outdated: bool = False) -> None:
        self._skips_outdated = skips_outdated
        self._config = config
        self._identity = identity
        self._topic = config.topics.state
        self._store = TopicStore(config)
        self._buffers: dict[int, ChunkBuffer] = {}  # one for each followed shard
        self._unread_shards: set[int] = set()  # Kafka failed while their chains were loaded
        # Each of the next two is written by only one thread, which replaces it and never mutates it.
        self._requested_shards: frozenset[int] = frozenset()
        self._shards: dict[int, ShardView] = {}
        self._reported_shards = self._shards
        self._closing = threading.Event()
        executor = ThreadPoolExecutor(1, "streamproc-peers")
        self._task = executor.submit(self._follow_topic)
        executor.shutdown(wait=False)

    def poll_checkpoints(self, shard_numbers: set[int]) -> dict[int, ShardView] | None:
        self._requested_shards = frozenset(shard_numbers)
        if self._task.done():
            self._task.result()  # raises the background thread's error
        if (shards := self._shards) is self._reported_shards:
            return None
        self._reported_shards = shards
        return shards

    def close(self) -> None:
        self._closing.set()

    def _follow_topic(self) -> None:
        # If a trim passes this consumer's position, a newer checkpoint follows the first retained offset.
        consumer = connection.create_consumer(self._config, {"auto.offset.reset": "earliest"})
        try:
            while not self._closing.is_set():
                try:
                    self._update_assignment(consumer, self._requested_shards)
                    if (message := consumer.poll(POLL_SECONDS)) is None:
                        continue
                    if is_unreadable_batch(message):  # its checkpoint then fails validation
                        skip_unreadable_batch(self._config, consumer, message)
                    else:
                        self._handle_record(message)
                except (KafkaException, KafkaUnavailableError) as error:
                    if isinstance(error, KafkaException) and is_fatal_error(error):
                        raise
                    log.warning("Cannot read other workers' checkpoints now: %s", error)
                    self._closing.wait(RETRY_SECONDS)
        finally:
            consumer.close()

    def _update_assignment(self, consumer: Consumer, shard_numbers: frozenset[int]) -> None:
        for number in self._buffers.keys() - shard_numbers:
            consumer.incremental_unassign([TopicPartition(self._topic, number)])
            del self._buffers[number]
            self._shards = {other: shard for other, shard in self._shards.items() if other != number}
        for number in shard_numbers - self._buffers.keys():
            if self._closing.is_set():
                return
            if (restored := self._store.load_newest(number, self._restore_peer)) is not None:
                self._shards = self._shards | {number: restored}
            start_offset = self._store.get_checkpoint_offset(number)
            consumer.incremental_assign([TopicPartition(self._topic, number, start_offset)])
            self._buffers[number] = ChunkBuffer()
        for number in self._unread_shards & shard_numbers:
            if (restored := self._load_newer_shard(number)) is not None:
                self._shards = self._shards | {number: restored}
            self._unread_shards.remove(number)

    def _handle_record(self, message: Message) -> None:
        if (kafka_error := message.error()) is not None:
            raise KafkaException(kafka_error)
        number = message.partition() or 0
        if (buffer := self._buffers.get(number)) is None:
            return
        if message.key() != MANIFEST_KEY:
            buffer.add_chunk(message.key(), message.value())
            return
        try:
            restored = self._read_checkpoint(number, read_manifest(message.value()), buffer)
        except CorruptCheckpointError as error:
            log.warning(
                "Skipping the checkpoint at offset %s of %s: %s", message.offset(), self._topic, error
            )
        except KafkaException, KafkaUnavailableError:
            self._unread_shards.add(number)
            raise
        else:
            if restored is not None:
                self._shards = self._shards | {number: restored}

    def _read_checkpoint(self, number: int, manifest: Manifest, buffer: ChunkBuffer) -> ShardView | None:
        """Return shard `number` as of `manifest` or later, or None if the known view is at least as new."""
        known_shard, link = self._shards.get(number), manifest.link
        if isinstance(known_shard, KeyedPeerShard) and link == known_shard.link.get_successor():
            return known_shard.append_delta(buffer.assemble_checkpoint(manifest, number))
        if known_shard and manifest.header and _is_redundant(manifest.header, known_shard.create_header()):
            buffer.discard_chunks(manifest)
            return None
        if link is None or link.index == 0:
            return self._restore_peer(buffer.assemble_checkpoint(manifest, number))
        buffer.discard_chunks(manifest)
        return self._load_newer_shard(number)  # a predecessor of this delta was skipped

    def _load_newer_shard(self, number: int) -> ShardView | None:
        restored, known_shard = self._store.load_newest(number, self._restore_peer), self._shards.get(number)
        if restored and known_shard and _is_redundant(restored.create_header(), known_shard.create_header()):
            return None
        return restored

    def _restore_peer(self, checkpoint: Checkpoint) -> ShardView | None:
        if self._skips_outdated and is_outdated(self._identity, checkpoint.header):
            return None
        restored = restore_shard(self._identity, checkpoint, self._store)
        if checkpoint.link is not None and isinstance(restored.sketch, KeyedSketch):
            return KeyedPeerShard.from_sketch(restored.header, checkpoint.link, restored.sketch)
        return restored


def _is_redundant(header: CheckpointHeader, known_header: CheckpointHeader) -> bool:
    """A worker that has lost a shard may still write a checkpoint with less progress."""
    is_older = header.lineage == known_header.lineage and header.progress < known_header.progress
    return is_older or header == known_header
