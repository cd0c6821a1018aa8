"""The reader of the queries topic."""

import logging
import time
from collections.abc import Callable, Iterator

from confluent_kafka import Message, TopicPartition

from streamproc.config import Config
from streamproc.errors import KafkaUnavailableError
from streamproc.kafka import connection
from streamproc.kafka.scan import fetch_watermarks
from streamproc.kafka.unreadable import is_unreadable_batch, skip_unreadable_batch
from streamproc.protocol import BadQuery, Query, Refusal, decode_query

log = logging.getLogger(__name__)

# A client may still wait for a query that it sent while no worker ran. A duplicate answer is harmless.
LOOK_BACK_SECONDS = 120
# These limit the rate of reading. Excess queries stay in Kafka, so they cannot slow down ingestion.
MAX_QUERIES_PER_READ = 256
MAX_BYTES_PER_READ = 1 << 20
READ_INTERVAL_SECONDS = 0.04
MAX_KEY_BYTES = 256


class QueryReader:
    """Reads queries, starting `LOOK_BACK_SECONDS` in the past. Every worker that owns a shard has one.

    Args:
        config: The stream's configuration.
        write_refusal: Receives the refusal of each invalid query. It is None except on the leader.

    Raises:
        KafkaUnavailableError: The broker has no metadata for the queries topic.
    """

    def __init__(self, config: Config, write_refusal: Callable[[Refusal], None] | None) -> None:
        self._config = config
        self._topic = config.topics.queries
        self._write_refusal = write_refusal
        self._next_read_at = 0.0
        self._consumer = connection.create_consumer(config, {"auto.offset.reset": "earliest"})
        try:
            self._consumer.assign(self._find_start_offsets())
        except BaseException:
            self._consumer.close()
            raise

    def read_queries(self) -> list[Query]:
        """Return the valid queries that have arrived, and refuse the invalid ones."""
        queries = []
        for message in self._poll_messages():
            if (error := message.error()) is not None:
                log.warning("Cannot read %s: %s", self._topic, error.str())
                if is_unreadable_batch(message):
                    skip_unreadable_batch(self._config, self._consumer, message)
                continue
            try:
                queries.append(decode_query(message.value()))
            except BadQuery as invalid:
                if self._write_refusal is not None:
                    key = (message.key() or b"")[:MAX_KEY_BYTES].decode(errors="replace")
                    location = f"{self._topic}/{message.partition()}/{message.offset()}"
                    self._write_refusal(Refusal(invalid.request_id or key or location, str(invalid)))
        return queries

    def close(self) -> None:
        """Close the consumer."""
        self._consumer.close()

    def _find_start_offsets(self) -> list[TopicPartition]:
        topic, timeout = self._topic, connection.REQUEST_TIMEOUT_SECONDS
        partitions = self._consumer.list_topics(topic, timeout).topics[topic].partitions
        if not partitions:  # the metadata of a new topic reaches each broker at a different time
            raise KafkaUnavailableError(
                f"the broker does not know the topic {topic}; if it was deleted, restart the worker"
            )
        # Fetch numeric end offsets first: a query that arrives while OFFSET_END is resolved would be missed.
        end_offsets = {number: fetch_watermarks(self._consumer, topic, number)[1] for number in partitions}
        cutoff_ms = int((time.time() - LOOK_BACK_SECONDS) * 1000)
        results = self._consumer.offsets_for_times(
            [TopicPartition(topic, number, cutoff_ms) for number in partitions], timeout
        )
        return [
            result
            if result.offset >= 0
            else TopicPartition(topic, result.partition, end_offsets[result.partition])
            for result in results
        ]

    def _poll_messages(self) -> Iterator[Message]:
        if time.monotonic() < self._next_read_at:
            return
        byte_count = 0
        for _ in range(MAX_QUERIES_PER_READ):
            if byte_count >= MAX_BYTES_PER_READ or (message := self._consumer.poll(0)) is None:
                break
            byte_count += len(message)
            yield message
        self._next_read_at = time.monotonic() + READ_INTERVAL_SECONDS
