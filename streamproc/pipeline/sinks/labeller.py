"""The labeller, which writes the labels topic on its own thread and with its own consumer group.

The sketch never waits for it. An offset is committed only after Kafka has acknowledged the labels below it, so
each event is labelled at least once.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from itertools import batched

from confluent_kafka import KafkaException, Message
from confluent_kafka.admin import AdminClient

from streamproc.batches import RecordBatch
from streamproc.checkpoint import StreamIdentity, find_lagging_partition
from streamproc.config import Config
from streamproc.errors import ConfigError, KafkaUnavailableError
from streamproc.interfaces import LEADER_SHARD
from streamproc.kafka import connection
from streamproc.kafka.producer import ANY_PARTITION, RecordProducer
from streamproc.kafka.scan import (
    fetch_committed_end_offsets,
    fetch_watermarks,
    open_scan_consumer,
    scan_forward,
)
from streamproc.kafka.shard_assignment import ShardAssignment
from streamproc.kafka.topics import fetch_topic_settings
from streamproc.monitoring.monitor import Monitor
from streamproc.pipeline.consumers.events import MAX_RECORDS_PER_CALL, build_record_batch
from streamproc.pipeline.consumers.unlabelled import UnlabelledEventReader, pop_ordered_events
from streamproc.pipeline.decoders.debezium import TableTruncatedError
from streamproc.pipeline.modes.ordered_changes import find_truncated_ids
from streamproc.pipeline.modes.partitioning import PartitionValidator
from streamproc.pipeline.persistence.topic_store import TopicStore
from streamproc.pipeline.sinks.label_clusterings import ClusteringFollower
from streamproc.pipeline.sinks.label_index import LabelIndex, requires_label_index
from streamproc.pipeline.sinks.label_records import LabelChunk, build_label_chunks, encode_labels
from streamproc.pipeline.sinks.topics import create_source_header
from streamproc.protocol import Clustering

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
MAINTENANCE_INTERVAL_SECONDS = 5.0
RETRY_SECONDS = 1.0
_PRODUCER_SETTINGS = {
    "partitioner": "murmur2_random",  # as in Java, so that Kafka Streams can join on the key
    "linger.ms": 20,
    "queue.buffering.max.kbytes": 32 << 10,
    "delivery.report.only.error": True,
}


@contextmanager
def run_labeller(config: Config, identity: StreamIdentity, monitor: Monitor) -> Iterator[Callable[[], None]]:
    """Write labels during a `with` block, if `config.labels` is set.

    Yields:
        A function that raises the exception that stopped the labeller, if there is one.
    """
    if not config.labels:
        yield lambda: None
        return
    stop = threading.Event()
    with ThreadPoolExecutor(1, "streamproc-labels") as executor:
        future = executor.submit(_run_with_restarts, config, identity, monitor, stop)
        try:
            yield lambda: future.result() if future.done() else None
        finally:
            stop.set()


def _run_with_restarts(
    config: Config, identity: StreamIdentity, monitor: Monitor, stop: threading.Event
) -> None:
    while not stop.is_set():
        try:
            with ExitStack() as stack:
                labeller = _Labeller(config, identity, stack)
                while not stop.is_set():
                    labeller.run_step()
                    monitor.record_label_lags(labeller.compute_lags())
        except (KafkaException, KafkaUnavailableError) as error:
            cause = connection.describe_transient_error(error)
            log.warning("Restarting the labeller from its last committed offsets: %s", cause)
            stop.wait(RETRY_SECONDS)


def _validate_label_retention(config: Config, admin: AdminClient) -> None:
    """Window mode writes no tombstones, so retention must remove the labels of expired events."""
    topic = config.topics.labels
    settings = fetch_topic_settings(admin, topic)
    if "delete" not in str(settings["cleanup.policy"].value) or settings["retention.ms"].value == "-1":
        raise ConfigError(
            f"{topic} would keep the labels of expired events for ever. "
            "Give it cleanup.policy=delete or compact,delete, and a retention.ms longer than the window"
        )


def _get_cutoff_ms(record: Clustering | None) -> int:
    return round(1000 * record.cutoff.timestamp()) if record and record.cutoff else -1


class _Labeller:
    def __init__(self, config: Config, identity: StreamIdentity, stack: ExitStack) -> None:
        self._config = config
        self._admin = connection.create_admin_client(config)
        self._producer = RecordProducer(config, _PRODUCER_SETTINGS)
        self._assignment = stack.enter_context(closing(ShardAssignment(config, config.labeller_group_id)))
        clustering_consumer = stack.enter_context(closing(connection.create_consumer(config)))
        self._follower = ClusteringFollower(config, clustering_consumer, create_source_header(identity))
        self._index: LabelIndex | None = None
        self._expiry_target: Clustering | None = None  # the clustering whose cutoff is applied next
        self._held_records: RecordBatch | None = None  # removed from the readers' buffers, but not labelled
        self._readers: dict[int, UnlabelledEventReader] = {}
        stack.callback(self._update_readers, set())
        self._validator: PartitionValidator | None = None  # set if records need keys
        # A table keys its records, so an id stays in one partition. Otherwise a deletion can be in another
        # partition than its insertion, and the partitions must be merged.
        traits = config.mode_traits
        self._merges_partitions = "delete" in traits.allowed_operations and not traits.requires_ids
        self._barrier: dict[int, int] = {}
        self._refresh_topic_metadata()
        if traits.has_expiry:
            _validate_label_retention(config, self._admin)

    def compute_lags(self) -> dict[int, int]:
        return {shard: reader.compute_lag(self._end_offsets) for shard, reader in self._readers.items()}

    def run_step(self) -> None:
        """Read events and clusterings, and write the labels that are due."""
        self._update_readers(self._assignment.poll(0))
        readers = self._readers.values()
        has_read = [reader.fill_buffers(POLL_SECONDS / len(readers), self._barrier) for reader in readers]
        self._follower.poll_clusterings(0 if any(has_read) else POLL_SECONDS)
        self._advance_barrier()
        if records := self._held_records or pop_ordered_events(readers, self._get_limits(), self._barrier):
            if self._awaits_new_key(records):
                self._held_records = records
                return self._follower.poll_clusterings(POLL_SECONDS)
            self._held_records = None
            self._write_labels(records)
            self._producer.flush()
            self._assignment.commit(self._get_labelled_offsets())
        self._expire_labels()
        if time.monotonic() >= self._maintenance_at:
            self._refresh_topic_metadata()
            self._assignment.commit(self._get_labelled_offsets())  # or Kafka expires idle offsets

    def _update_readers(self, owned_shards: set[int]) -> None:
        if owned_shards == self._readers.keys():
            return
        # Held records are read again, from the committed offsets.
        retained_shards = set() if self._held_records else owned_shards
        self._held_records = None
        for shard in self._readers.keys() - retained_shards:
            self._readers.pop(shard).close()
        for shard in sorted(owned_shards - self._readers.keys()):
            offsets = self._assignment.fetch_committed_offsets(len(self._end_offsets))
            self._readers[shard] = UnlabelledEventReader(self._config, shard, offsets)
            self._readers[shard].add_partitions(len(self._end_offsets))
            log.info("Labelling shard %d", shard)
        self._restore_index()

    def _get_labelled_offsets(self) -> dict[int, int]:
        return dict(item for reader in self._readers.values() for item in reader.labelled_offsets.items())

    def _refresh_end_offsets(self) -> None:
        timeout = connection.REQUEST_TIMEOUT_SECONDS
        self._end_offsets = fetch_committed_end_offsets(self._admin, self._config.topics.events, timeout)
        for reader in self._readers.values():
            reader.add_partitions(len(self._end_offsets))

    def _refresh_topic_metadata(self) -> None:
        self._refresh_end_offsets()
        config, partition_count = self._config, len(self._end_offsets)
        is_current = self._validator is not None and self._validator.partition_count == partition_count
        if config.mode_traits.requires_ids and not is_current:
            cleanup_policy = fetch_topic_settings(self._admin, config.topics.events)["cleanup.policy"].value
            if partition_count > 1 or "compact" in str(cleanup_policy):
                self._validator = PartitionValidator(config, partition_count)
                if checkpoint := TopicStore(config).load(LEADER_SHARD):
                    self._validator.inherit_layout(checkpoint.header)
        self._maintenance_at = time.monotonic() + MAINTENANCE_INTERVAL_SECONDS

    def _advance_barrier(self) -> None:
        """Move the barrier to the end of the topic once all events below it are labelled and others are waiting."""
        if not self._merges_partitions or len(self._end_offsets) == 1:
            return
        offsets = self._get_labelled_offsets()
        if find_lagging_partition(self._barrier | offsets, self._barrier) is None and any(
            buffer.messages for reader in self._readers.values() for buffer in reader.buffers.values()
        ):
            self._refresh_end_offsets()
            self._barrier = self._end_offsets

    def _get_limits(self) -> dict[int, int]:
        """Return, by partition, the offset below which events can be labelled now."""
        models = self._follower.models.values()
        if self._config.labels_at_once and any(model.record.clusters for model in models):
            return dict(item for reader in self._readers.values() for item in reader.offsets.items())
        return self._follower.covered_offsets

    def _awaits_new_key(self, records: RecordBatch) -> bool:
        """Return whether `records` are ahead of the clusterings, and have a key without a clustering."""
        if not (self._config.labels_at_once and self._config.key_by):
            return False
        covered_offsets, models = self._follower.covered_offsets, self._follower.models
        limits = [covered_offsets.get(partition, 0) for partition in records.partitions.tolist()]
        uncovered = records.take((records.offsets >= limits).nonzero()[0])
        try:
            return any(
                label.key not in models and not (is_deleted or keeps_point)
                for chunk in build_label_chunks(uncovered, self._config, {})
                for label, is_deleted, keeps_point in zip(
                    chunk.labels, chunk.deleted, chunk.keeps_point, strict=True
                )
            )
        except TableTruncatedError:
            return True

    def _write_labels(self, records: RecordBatch) -> None:
        if self._validator is not None:
            records = self._validator.filter_records(records).records
        while records:
            try:
                for chunk in build_label_chunks(records, self._config, self._follower.models):
                    self._send_chunk(chunk)
                return
            except TableTruncatedError as truncation:
                if self._validator is not None:
                    raise
                self._write_labels(records.take(slice(truncation.index)))
                self._delete_truncated_labels(truncation.table, int(records.offsets[truncation.index]))
                self._restore_index()
                records = records.take(slice(truncation.index + 1, None))

    def _send_chunk(self, chunk: LabelChunk) -> None:
        topic, cutoff_ms = self._config.topics.labels, _get_cutoff_ms(self._follower.latest_record)
        if self._index is None:
            self._producer.send_records(topic, encode_labels(chunk, cutoff_ms))
        else:
            self._producer.send_with_headers(topic, ANY_PARTITION, self._index.apply_chunk(chunk, cutoff_ms))

    def _expire_labels(self) -> None:
        """Apply a clustering's cutoff once the events that it covers, which may renew an id, are labelled."""
        if self._index is None or not self._config.window_seconds:
            return
        record = self._expiry_target = self._expiry_target or self._follower.latest_record
        if (
            record is None
            or find_lagging_partition(record.offsets | self._get_labelled_offsets(), record.offsets)
            is not None
        ):
            return
        tombstones = self._index.expire_labels(_get_cutoff_ms(record))
        self._producer.send_with_headers(self._config.topics.labels, ANY_PARTITION, tombstones)
        self._producer.flush()
        self._expiry_target = None

    def _restore_index(self) -> None:
        """Rebuild the index of this worker's shards from the labels topic, if the stream needs one."""
        if self._index is not None:
            self._index.close()
            self._index = None
        if self._readers and requires_label_index(self._config):
            self._producer.flush()
            self._index = LabelIndex(self._config, set(self._readers), self._scan_labels())

    def _scan_labels(self) -> Iterator[Message]:
        topic = self._config.topics.labels
        with open_scan_consumer(self._config) as consumer:
            for partition in fetch_committed_end_offsets(
                self._admin, topic, connection.REQUEST_TIMEOUT_SECONDS
            ):
                yield from scan_forward(
                    consumer, topic, partition, *fetch_watermarks(consumer, topic, partition)
                )

    def _delete_truncated_labels(self, table_name: str | None, offset: int) -> None:
        """Write tombstones for a truncation at `offset` of the single partition. The record lists no ids."""
        config, topics = self._config, self._config.topics
        self._producer.flush()
        with open_scan_consumer(config) as consumer:
            first_offset, _ = fetch_watermarks(consumer, topics.events, 0)
            messages = scan_forward(consumer, topics.events, 0, first_offset, offset)
            chunks = batched(messages, MAX_RECORDS_PER_CALL, strict=False)
            history = (build_record_batch(list(chunk)) for chunk in chunks)
            if (ids := find_truncated_ids(history, table_name, config)) is not None:
                return self._producer.send_records(topics.labels, ((id_.encode(), None) for id_ in ids))
        # The topic holds one table, so every id on the labels topic is removed.
        self._producer.send_records(
            topics.labels, ((label.key(), None) for label in self._scan_labels() if label.value())
        )
