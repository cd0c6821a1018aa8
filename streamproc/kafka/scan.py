"""Looking up partition offsets, and reading an offset range forwards or backwards."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from functools import partial

from confluent_kafka import (
    Consumer,
    IsolationLevel,
    KafkaError,
    KafkaException,
    Message,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, OffsetSpec, TopicDescription

from streamproc.config import Config
from streamproc.errors import KafkaUnavailableError
from streamproc.kafka import connection
from streamproc.kafka.retry import FAILOVER_SECONDS, retry_request

MAX_SCAN_RECORDS = 32  # the records held in memory during a backward scan
PROBE_TIMEOUT_SECONDS = 3.0
UNREADABLE_CODES = (KafkaError._BAD_COMPRESSION, KafkaError._BAD_MSG)
UNKNOWN_TOPIC_CODES = (KafkaError.UNKNOWN_TOPIC_OR_PART,)  # a broker can have stale metadata


def open_scan_consumer(config: Config, committed: bool = True) -> closing[Consumer]:
    """Create a consumer for `scan_forward` and `scan_backward`. Without `committed`, it reads aborted records."""
    # A seek waits for the pending fetch, which at the end of a partition lasts for fetch.wait.max.ms.
    settings = {"enable.partition.eof": True, "auto.offset.reset": "earliest", "fetch.wait.max.ms": 10}
    if not committed:
        settings["isolation.level"] = "read_uncommitted"
    return closing(connection.create_consumer(config, settings))


def fetch_watermarks(consumer: Consumer, topic: str, partition: int) -> tuple[int, int]:
    """Return the first retained offset, and the offset after the last one that `consumer` can read."""
    send_request = partial(consumer.get_watermark_offsets, TopicPartition(topic, partition))
    return retry_request(consumer, topic, send_request, FAILOVER_SECONDS, UNKNOWN_TOPIC_CODES)


def describe_topic(
    admin: AdminClient, topic: str, timeout: float, extra_retriable_codes: Collection[int] = ()
) -> TopicDescription:
    """Return the description of `topic`, retrying as `retry_request` does."""

    def send_request(attempt_timeout: float) -> TopicDescription:
        return admin.describe_topics(TopicCollection([topic]), request_timeout=attempt_timeout)[
            topic
        ].result()

    return retry_request(admin, topic, send_request, timeout, extra_retriable_codes)


def fetch_committed_end_offsets(admin: AdminClient, topic: str, timeout: float) -> dict[int, int]:
    """Return the last stable offset of every partition of `topic`."""
    return fetch_end_offsets(
        admin, topic, [each.id for each in describe_topic(admin, topic, timeout).partitions], timeout
    )


def fetch_end_offsets(
    admin: AdminClient, topic: str, partitions: Iterable[int], timeout: float, committed: bool = True
) -> dict[int, int]:
    """Return the end offset of each of `partitions`. With `committed`, it stops at the first open transaction."""
    level = IsolationLevel.READ_COMMITTED if committed else IsolationLevel.READ_UNCOMMITTED
    offset_specs = {TopicPartition(topic, partition): OffsetSpec.latest() for partition in partitions}

    def send_request(attempt_timeout: float) -> dict[int, int]:
        futures = admin.list_offsets(offset_specs, isolation_level=level, request_timeout=attempt_timeout)
        ends = {each.partition: future.result().offset for each, future in futures.items()}
        # A request that times out does not raise, and returns an invalid offset instead.
        if min(ends.values()) < 0:
            raise KafkaException(
                KafkaError(KafkaError._TIMED_OUT, f"no end offsets were returned for {topic}")
            )
        return ends

    return retry_request(admin, topic, send_request, timeout)


def scan_forward(
    consumer: Consumer, topic: str, partition: int, start: int, end: int, *, skip_unreadable: bool = False
) -> Iterator[Message]:
    """Yield the records with offsets in [start, end), using a consumer from `open_scan_consumer`.

    With `skip_unreadable`, a batch that fails its checksum or decompression is skipped. That takes one fetch per
    record in it, so it suits only the topics that the workers write in small batches.

    Raises:
        KafkaException: A record cannot be read.
        KafkaUnavailableError: The broker stopped responding.
    """
    if start >= end:
        return
    consumer.assign([TopicPartition(topic, partition, start)])
    while start < end:
        if (message := consumer.poll(3 * connection.REQUEST_TIMEOUT_SECONDS)) is None:
            raise KafkaUnavailableError(
                f"Kafka stopped answering while {topic} was being read; check the broker"
            )
        offset = message.offset() or 0
        if (error := message.error()) is None:
            if start <= offset < end:
                yield message
            start = max(start, offset + 1)
        elif error.code() == KafkaError._PARTITION_EOF:
            return
        elif skip_unreadable and error.code() in UNREADABLE_CODES:
            start = max(start, offset) + 1
            consumer.assign([TopicPartition(topic, partition, start)])
        else:
            raise KafkaException(error)


def scan_backward(consumer: Consumer, topic: str, partition: int) -> Iterator[Message]:
    """Yield every readable record, the latest first. `consumer` may run other scans between records."""
    first, end = fetch_watermarks(consumer, topic, partition)
    span = 1
    while end > first:
        start = max(first, end - span)
        records = list(scan_forward(consumer, topic, partition, start, end, skip_unreadable=True))
        yield from reversed(records)
        end, span = start, min(2 * span, MAX_SCAN_RECORDS) if records else 2 * span


class KafkaProbe:
    """The watchdog's own connection to Kafka."""

    def __init__(self, config: Config) -> None:
        self._topic = config.topics.events
        # The worker's other clients log the same connection errors.
        self._admin = connection.create_admin_client(config, on_error=lambda _error: None)

    def __call__(self, partitions: Collection[int]) -> dict[int, int] | None:
        """Return the last stable offsets of the event `partitions`, or None if Kafka does not respond."""
        self._admin.poll(0)  # drains the error queue
        try:
            if not partitions:
                self._admin.describe_cluster(request_timeout=PROBE_TIMEOUT_SECONDS).result()
                return {}
            # Records behind an open transaction cannot be read yet, so they are not lag.
            return fetch_end_offsets(self._admin, self._topic, partitions, PROBE_TIMEOUT_SECONDS)
        except KafkaException:
            return None
