"""Assigns shards to workers: a worker owns the shards whose state topic partitions its group member holds."""

import logging
from contextlib import suppress

from confluent_kafka import OFFSET_END, Consumer, KafkaException, TopicPartition

from streamproc.config import Config
from streamproc.kafka import connection
from streamproc.kafka.retry import is_fatal_error

log = logging.getLogger(__name__)


class ShardAssignment:
    """A member of the consumer group `group`, by default the group of the workers.

    Attributes:
        owned: The shards that this member owned at the last `poll`.
        lost: The shards that the last `poll` removed because the member's session had expired.
    """

    def __init__(self, config: Config, group: str | None = None) -> None:
        self._events_topic = config.topics.events
        # With cooperative rebalancing, a worker that joins or leaves does not make the others reload shards.
        settings = {
            "partition.assignment.strategy": "cooperative-sticky",
            "group.id": group or config.worker_group_id,
        }
        self._consumer = connection.create_consumer(config, settings)
        self.owned: set[int] = set()
        self.lost: set[int] = set()
        self._consumer.subscribe([config.topics.state], on_assign=_assign_paused, on_lost=self._record_loss)

    def poll(self, timeout: float) -> set[int]:
        """Serve the group protocol for up to `timeout` seconds, and return the owned shards.

        Raises:
            KafkaException: An error occurred that a retry cannot resolve.
        """
        self.lost = set()
        message = self._consumer.poll(timeout)
        if message is not None and (error := message.error()) is not None:
            if error.fatal() or is_fatal_error(error):
                raise KafkaException(error)
            log.warning("Kafka: %s", error.str())
        self.owned = {assigned.partition for assigned in self._consumer.assignment()} - self.lost
        return self.owned

    def commit(self, offsets: dict[int, int]) -> None:
        """Commit `offsets` of the events topic asynchronously, and ignore failures.

        Lag monitors read them and the labeller resumes from them. Shards resume from their own state.
        """
        if offsets:
            with suppress(KafkaException):
                self._consumer.commit(
                    offsets=[TopicPartition(self._events_topic, *item) for item in offsets.items()]
                )

    def fetch_committed_offsets(self, partition_count: int) -> dict[int, int]:
        """Return the group's offsets in those of the first `partition_count` partitions that have one."""
        partitions = [TopicPartition(self._events_topic, partition) for partition in range(partition_count)]
        committed = self._consumer.committed(partitions, connection.REQUEST_TIMEOUT_SECONDS)
        return {entry.partition: entry.offset for entry in committed if entry.offset >= 0}

    def close(self) -> None:
        """Leave the group, which reassigns the owned shards."""
        self._consumer.close()

    def _record_loss(self, _consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self.lost |= {entry.partition for entry in partitions}


def _assign_paused(consumer: Consumer, partitions: list[TopicPartition]) -> None:
    """Accept `partitions` without fetching from them."""
    consumer.incremental_assign(
        [TopicPartition(entry.topic, entry.partition, OFFSET_END) for entry in partitions]
    )
    consumer.pause(partitions)
