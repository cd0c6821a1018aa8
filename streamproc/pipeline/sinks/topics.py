"""The `ResultSink` that writes to the clusterings, answers and rejected topics."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from itertools import chain, starmap

from confluent_kafka import KafkaException, Message
from msgspec.structs import replace

from streamproc.checkpoint import StreamIdentity
from streamproc.config import Config
from streamproc.errors import KafkaUnavailableError, UserError
from streamproc.kafka import connection
from streamproc.kafka.clusterings import (
    build_entry_headers,
    parse_entry,
    scan_last_messages,
    scan_messages_backward,
)
from streamproc.kafka.producer import (
    ANY_PARTITION,
    Headers,
    RecordProducer,
    WriteError,
    create_transactional_producer,
)
from streamproc.kafka.retry import is_fatal_error
from streamproc.kafka.scan import fetch_watermarks, open_scan_consumer
from streamproc.kafka.topics import TopicGuard, fetch_topic_id
from streamproc.monitoring.monitor import Monitor
from streamproc.parts import split_record
from streamproc.pipeline.sinks.splitting import RecordSplitter
from streamproc.protocol import (
    Answer,
    Clustering,
    KeyedBatch,
    KeyedEntry,
    Refusal,
    Rejected,
    SequenceCounters,
    decode_clustering,
    decode_sequence_counters,
    encode,
    find_latest_clustering,
)

log = logging.getLogger(__name__)

TRANSACTION_TIMEOUT_MS = 60_000
MIN_COORDINATES_PER_MS = 200  # about 10 MB/s. A transaction gets the time to write a clustering at this rate
MAX_TRANSACTION_TIMEOUT_MS = 900_000  # a broker's default limit
# The parts of a large clustering wait outside the producer, where they cannot exceed message.timeout.ms.
RESULT_BUFFER = {"queue.buffering.max.kbytes": 128 << 10}
NOTICE_BUFFER_KBYTES = 16 << 10


def create_source_header(identity: StreamIdentity) -> tuple[str, bytes]:
    """Return the record header that identifies the events topic to which a clustering's offsets refer."""
    return "events-topic-id", identity.topic_id.encode()


def _clear_position(record: Clustering) -> Clustering:
    """Remove the fields that refer to an events topic which has been replaced."""
    return replace(record, offsets={}, tails={}, cutoff=None)


class ClusteringPublisher:
    """Writes the clusterings topic. All workers share one transactional.id, so only one can write at a time."""

    def __init__(self, config: Config, identity: StreamIdentity) -> None:
        self._config = config
        self._topic = config.topics.clusterings
        self._transactional_id = f"{config.name}.leader"
        self._source_header = create_source_header(identity)
        self._producer: RecordProducer | None = None
        self._splitter = RecordSplitter(config, self._topic)

    def take_over(self) -> Clustering | None:
        """Fence every earlier publisher, and return the record from which the sequence continues.

        Raises:
            KafkaUnavailableError: A retry may succeed.
            UserError: The broker denies access or rejects the settings.
        """
        with self._discard_producer_on_error():
            self._fence_publishers()
            return self._read_latest_clustering()

    def take_over_keys(self) -> list[KeyedEntry]:
        """Like `take_over`, but return the entry from which each key's sequence continues."""
        with (
            self._discard_producer_on_error(),
            open_scan_consumer(self._config) as consumer,
            open_scan_consumer(self._config, committed=False) as uncommitted_consumer,
        ):
            self._fence_publishers()
            messages, last_stable_offset = scan_last_messages(consumer, self._topic)
            # `_read_latest_clustering` explains why hanging records count.
            messages |= scan_last_messages(uncommitted_consumer, self._topic, last_stable_offset)[0]
        entries = (self._restore_entry(message) for message in messages.values() if message.value())
        return [entry for entry in entries if entry is not None and entry.clustering.key is not None]

    def append_keyed(self, batch: KeyedBatch) -> None:
        """Like `append`, for all records of `batch`."""
        no_headers: Headers = []
        tombstones = ((key.encode(), None, no_headers) for key in batch.deleted_keys)
        records = (
            (
                (entry.clustering.key or "").encode(),
                encode(entry.clustering),
                [self._source_header, *build_entry_headers(entry)],
            )
            for entry in batch.entries
        )
        self._commit_records(chain(tombstones, records))

    def _restore_entry(self, message: Message) -> KeyedEntry | None:
        self._splitter.restore_part_count(message)
        value = message.value() or b""
        try:
            record = decode_clustering(value)
        except UserError as error:
            log.warning("Skipping offset %s of %s: %s", message.offset(), self._topic, error)
            try:
                placeholder = self._build_placeholder(decode_sequence_counters(value))
            except UserError:
                return None
            key = (message.key() or b"").decode(errors="replace")
            return KeyedEntry(replace(placeholder, key=key))
        if self._source_header in (message.headers() or ()):
            return parse_entry(record, message)
        return KeyedEntry(_clear_position(record))

    def _fence_publishers(self) -> None:
        config = self._config
        k = config.clustering.k if isinstance(config.clustering.k, int) else config.points.max_k
        timeout_ms = TRANSACTION_TIMEOUT_MS + k * config.points.dim // MIN_COORDINATES_PER_MS
        self._producer = create_transactional_producer(
            config, self._transactional_id, min(timeout_ms, MAX_TRANSACTION_TIMEOUT_MS), RESULT_BUFFER
        )
        self._splitter = RecordSplitter(config, self._topic)

    def append(self, clustering: Clustering) -> None:
        """Commit `clustering` in a transaction of its own.

        Raises:
            KafkaUnavailableError: The outcome is unknown until the next call of `take_over`.
            UserError: The broker denies access or rejects the settings.
        """
        self._commit_records([(clustering.stream.encode(), encode(clustering), [self._source_header])])

    def _commit_records(self, records: Iterable[tuple[bytes, bytes | None, Headers]]) -> None:
        assert self._producer is not None
        producer = self._producer
        output_records = chain.from_iterable(starmap(self._splitter.build_records, records))
        with self._discard_producer_on_error():
            producer.producer.begin_transaction()
            # A single partition keeps the sequence in order for subscribers.
            producer.send_with_headers(self._topic, 0, output_records)
            producer.flush()
            producer.producer.commit_transaction(connection.REQUEST_TIMEOUT_SECONDS)

    @contextmanager
    def _discard_producer_on_error(self) -> Iterator[None]:
        try:
            yield
        except KafkaException as error:
            self._producer = None
            message = (
                f"cannot write to {self._topic} as the transactional.id {self._transactional_id}: "
                f"{connection.describe_error(error)}"
            )
            if is_fatal_error(error):
                raise UserError(f"{message}. Check this user's ACLs and the settings under [kafka]") from None
            raise KafkaUnavailableError(message) from None

    def _read_latest_clustering(self) -> Clustering | None:
        skipped_counters: list[SequenceCounters] = []

        def skip_record(message: Message, error: UserError) -> None:
            log.warning("Skipping offset %s of %s: %s", message.offset(), self._topic, error)
            with suppress(UserError):
                skipped_counters.append(decode_sequence_counters(message.value() or b""))

        with (
            open_scan_consumer(self._config) as consumer,
            open_scan_consumer(self._config, committed=False) as uncommitted_consumer,
        ):
            # Fencing aborts the last publisher's transaction, unless a stopping broker lost the marker. The next
            # commit would then also expose that hanging record, so the sequence must continue from it.
            _, last_stable_offset = fetch_watermarks(consumer, self._topic, 0)
            hanging = scan_messages_backward(uncommitted_consumer, self._topic, last_stable_offset)
            messages = chain(hanging, scan_messages_backward(consumer, self._topic))
            found = find_latest_clustering(messages, Message.value, skip_record)

        # Subscribers may have read a record that this version cannot, so its number and ids are not reused.
        counters = max(skipped_counters, key=lambda skipped: skipped.sequence, default=None)
        if counters is not None and (found is None or counters.sequence > found[0].sequence):
            return self._build_placeholder(counters)
        if found is None:
            return None
        latest, message = found
        self._splitter.restore_part_count(message)
        if self._source_header in (message.headers() or ()):
            return latest
        return _clear_position(latest)

    def _build_placeholder(self, counters: SequenceCounters) -> Clustering:
        """Build a record without clusters that carries only `counters`. It is never published."""
        return Clustering(
            stream=self._config.name,
            sequence=counters.sequence,
            next_id=counters.next_id,
            time=datetime.fromtimestamp(0, UTC),
            objective=self._config.clustering.objective,
            k=0,
            points=0,
            cost=0.0,
            cost_interval=(0.0, 0.0),
            exact=False,
            coreset_size=0,
            clusters=[],
        )


class KafkaResultSink:
    """Implements `ResultSink` and `KeyedResultSink`, which document the methods."""

    def __init__(self, config: Config, identity: StreamIdentity, guard: TopicGuard, monitor: Monitor) -> None:
        self._topics = config.topics
        self._identity = identity
        self._guard = guard
        self._monitor = monitor
        self._admin = connection.create_admin_client(config)
        # Separate producers, so that a clustering never queues behind many rejects or answers.
        self._publisher = ClusteringPublisher(config, identity)
        self._answer_producer = RecordProducer(config, {"linger.ms": 0} | RESULT_BUFFER)
        self._answer_splitter = RecordSplitter(config, config.topics.answers)
        self._notice_producer = RecordProducer(
            config, {"linger.ms": 20, "queue.buffering.max.kbytes": NOTICE_BUFFER_KBYTES}
        )

    def verify_source(self) -> None:
        # The guard tolerates an unreachable broker, but publishing requires a confirmed topic id.
        try:
            topic_id = fetch_topic_id(self._admin, self._topics.events)
        except KafkaException as error:
            if is_fatal_error(error):
                raise
            raise KafkaUnavailableError(
                f"cannot look up {self._topics.events}: {connection.describe_error(error)}"
            ) from None
        self._guard.check_topics()
        if topic_id != self._identity.topic_id:
            raise KafkaUnavailableError(
                f"the broker reports the id {topic_id} for {self._topics.events}, "
                f"but {self._identity.topic_id} is expected"
            )

    def write_rejects(self, records: list[Rejected]) -> None:
        self._notice_producer.send_records(
            self._topics.rejected, ((None, encode(record)) for record in records)
        )

    def write_refusal(self, refusal: Refusal) -> None:
        self._notice_producer.send_records(
            self._topics.answers, [(refusal.request_id.encode(), encode(refusal))]
        )
        self._monitor.record_refusal()

    def flush(self) -> None:
        self._notice_producer.flush()

    def acquire_leadership(self) -> Clustering | None:
        return self._publisher.take_over()

    def publish_clustering(self, clustering: Clustering) -> None:
        self._publisher.append(clustering)
        log.info(
            "Clustering %d: %s points, cost %.6g, %s rejected",
            clustering.sequence,
            f"{clustering.points:,}",
            clustering.cost,
            f"{clustering.rejected:,}",
        )

    def acquire_keyed_leadership(self) -> list[KeyedEntry]:
        return self._publisher.take_over_keys()

    def publish_keyed_clusterings(self, batch: KeyedBatch) -> None:
        self._publisher.append_keyed(batch)
        log.info("Published the clusterings of %s keys", f"{len(batch.entries):,}")

    def write_answer(self, answer: Answer) -> None:
        key, value = answer.request_id.encode(), encode(answer)
        try:
            if self._answer_splitter.requires_parts(value):
                self._answer_producer.write_records(self._topics.answers, 0, split_record(key, value))
            else:
                self._answer_producer.write_records(self._topics.answers, ANY_PARTITION, [(key, value)])
        except WriteError as error:
            if not error.too_large:
                raise
            self.write_refusal(Refusal(answer.request_id, f"{error}, or use a smaller k"))
        else:
            self._monitor.record_answer()
