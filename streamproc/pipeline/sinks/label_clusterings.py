"""The labeller's view of the clusterings topic: the latest clustering of each key, and how far they reach."""

from collections.abc import Iterable
from functools import cached_property

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaException, Message, TopicPartition

from sketches import Clustering as SolverResult
from streamproc.config import Config
from streamproc.kafka.clusterings import (
    create_message_joiner,
    parse_entry,
    scan_last_messages,
    scan_latest_clustering,
)
from streamproc.kafka.scan import open_scan_consumer
from streamproc.protocol import Clustering, find_latest_clustering
from streamproc.results import result_of


class LabelModel:
    """A published clustering, which is converted to the solver's type when it first labels an event."""

    def __init__(self, record: Clustering) -> None:
        self.record = record

    @cached_property
    def clustering(self) -> SolverResult:
        return result_of(self.record)


class ClusteringFollower:
    """Follows the clusterings topic with `consumer`, and accepts the records that have `source_header`.

    Attributes:
        models: The latest clustering of each live key. A stream without keys has one, under None.
        covered_offsets: By partition, the offset below which `models` account for every event.
        latest_record: The last record that was accepted, of any key.
    """

    def __init__(self, config: Config, consumer: Consumer, source_header: tuple[str, bytes]) -> None:
        self._config = config
        self._consumer = consumer
        self._source_header = source_header
        self._joiner = create_message_joiner()
        self.models: dict[str | None, LabelModel] = {}
        self.covered_offsets: dict[int, int] = {}
        self.latest_record: Clustering | None = None
        topic = config.topics.clusterings
        if config.key_by is None:
            found = scan_latest_clustering(config)
            start_offset = OFFSET_BEGINNING if found is None else (found[1].offset() or 0) + 1
            self._accept_messages(found[1:] if found else ())
        else:
            with open_scan_consumer(config) as scan_consumer:
                messages, start_offset = scan_last_messages(scan_consumer, topic)
            self._accept_messages(sorted(messages.values(), key=lambda message: message.offset() or 0))
        consumer.assign([TopicPartition(topic, 0, start_offset)])

    def poll_clusterings(self, timeout: float) -> None:
        """Read the new records, waiting up to `timeout` seconds for the first."""
        messages: list[Message] = []
        while (message := self._consumer.poll(timeout)) is not None:
            if (error := message.error()) is not None:
                raise KafkaException(error)
            messages += self._joiner.join_records([message])
            timeout = 0
        self._accept_messages(messages)

    def _accept_messages(self, messages: Iterable[Message]) -> None:
        # A clustering of a replaced events topic does not describe this topic's points or offsets.
        messages = [message for message in messages if self._source_header in (message.headers() or ())]
        if self._config.key_by is None:
            self._accept_latest(reversed(messages))
        else:
            for message in messages:
                self._accept_latest([message])

    def _accept_latest(self, messages: Iterable[Message]) -> None:
        if (found := find_latest_clustering(messages, Message.value)) is None:
            return
        record, message = found
        if any(len(cluster.center) != self._config.points.dim for cluster in record.clusters):
            return
        self.latest_record, self.models[record.key] = record, LabelModel(record)
        if record.key is None:
            self.covered_offsets = record.offsets
            return
        self.covered_offsets = parse_entry(record, message).covered_offsets or self.covered_offsets
        if record.is_empty:
            del self.models[record.key]
