"""The producers and the subscriber, which run beside the faults for the whole time."""

import itertools
import json
import queue
import time
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Message, Producer
from confluent_kafka.cimpl import TopicPartition

from benchmarks.chaos.cluster import PARTITIONS, TIMEOUT_SECONDS, Cluster, StalledError, wait_until
from benchmarks.chaos.workload import Record, Workload

TRANSACTION_EVERY = 5  # batches


class EventWriter:
    """An idempotent or transactional producer that retries across a broker restart."""

    def __init__(self, cluster: Cluster, transactional_id: str | None = None) -> None:
        self._topic = cluster.config.topics.events
        settings: dict[str, Any] = {}
        if transactional_id:  # the default timeout is shorter than a broker's restart on a loaded machine
            settings = {
                "transactional_id": transactional_id,
                "transaction_timeout_ms": int(1000 * TIMEOUT_SECONDS),
            }
        self._producer = Producer(cluster.get_client_settings(enable_idempotence=True, **settings))
        self._partitions = 0
        if transactional_id:
            _retry_call(self._producer.init_transactions)

    def write(self, records: list[Record]) -> dict[int, int]:
        """Wait for the acknowledgements, and return the offsets that cover the records."""
        if (needed := 1 + max(record.partition for record in records)) > self._partitions:
            wait_until("the producer to find a new partition", lambda: self._count_partitions() >= needed)
        offsets: dict[int, int] = {}
        errors: list[KafkaError] = []

        def on_delivery(error: KafkaError | None, message: Message) -> None:
            if error is None:
                offsets[message.partition() or 0] = (message.offset() or 0) + 1
            else:
                errors.append(error)

        for partition, value, key, timestamp_ms in records:
            self._producer.produce(
                self._topic, value, key, partition, on_delivery=on_delivery, timestamp=timestamp_ms
            )
        if self._producer.flush(TIMEOUT_SECONDS):
            raise StalledError("the broker did not acknowledge some events")
        if errors:
            raise KafkaException(errors[0])
        return offsets

    def begin_transaction(self) -> None:
        self._producer.begin_transaction()

    def abort_transaction(self) -> None:
        _retry_call(self._producer.abort_transaction)

    def commit(self, records: list[Record]) -> dict[int, int]:
        """Write the records in one transaction, again if the broker's restart aborts it."""
        for _ in range(3):
            self.begin_transaction()
            try:
                offsets = self.write(records)
                _retry_call(self._producer.commit_transaction)
                return offsets
            except KafkaException:
                self.abort_transaction()  # raises unless the transaction is known to be aborted
        raise StalledError("a transaction of events failed three times")

    def _count_partitions(self) -> int:
        self._partitions = len(self._producer.list_topics(self._topic, 2).topics[self._topic].partitions)
        return self._partitions


def _retry_call(call: Callable[[float], object]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while True:
        try:
            call(TIMEOUT_SECONDS)
            return
        except KafkaException as error:
            if not error.args[0].retriable() or time.monotonic() > deadline:
                raise


class LoadGenerator:
    """Writes the workload at a steady rate. Only `run` touches the workload."""

    def __init__(self, cluster: Cluster, workload: Workload, rate: float) -> None:
        self._cluster, self._workload, self._rate = cluster, workload, rate
        self.partitions = PARTITIONS
        self.written: dict[int, int] = {}  # the offsets that cover all that is committed
        self.extra_batches: queue.SimpleQueue[Callable[[int], list[Record]]] = queue.SimpleQueue()
        self.stop_at = float("inf")  # events

    def run(self) -> None:
        plain, transactional = EventWriter(self._cluster), EventWriter(self._cluster, "feed")
        start = time.monotonic()
        for number in itertools.count():
            if self._workload.event_count >= self.stop_at and self.extra_batches.empty():
                return
            make = self._workload.generate_batch if self.extra_batches.empty() else self.extra_batches.get()
            write = plain.write if number % TRANSACTION_EVERY else transactional.commit
            self.written = self.written | write(make(self.partitions))
            if self.stop_at == float("inf"):
                time.sleep(max(0, start + self._workload.event_count / self._rate - time.monotonic()))


def open_consumer(
    cluster: Cluster, topic: str, partitions: set[int], offset: int = OFFSET_BEGINNING
) -> Consumer:
    settings = {"group_id": "chaos-reader", "enable_auto_commit": False, "isolation_level": "read_committed"}
    consumer = Consumer(cluster.get_client_settings(fetch_wait_max_ms=100, **settings))
    consumer.assign([TopicPartition(topic, partition, offset) for partition in partitions])
    return consumer


def read_committed_records(cluster: Cluster, partitions: dict[int, int]) -> Iterator[Message]:
    """Yield the records that the events topic now holds."""
    topic, unread = cluster.config.topics.events, set(partitions)
    settings = {"group_id": "chaos-reader", "enable_auto_commit": False, "enable_partition_eof": True}
    with Consumer(cluster.get_client_settings(fetch_wait_max_ms=50, **settings)) as consumer:
        consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in partitions])
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while unread:
            if time.monotonic() > deadline:
                raise StalledError(f"could not read partitions {unread} to their ends")
            for message in consumer.consume(10_000, 0.1):
                if (error := message.error()) is None:
                    yield message
                elif error.code() == KafkaError._PARTITION_EOF:
                    unread.discard(message.partition())


def covers_offsets(clustering: dict[str, Any], offsets: dict[int, int]) -> bool:
    return all(clustering["offsets"].get(str(partition), 0) >= at for partition, at in offsets.items())


class Subscriber:
    """Reads the committed clusterings, and records each regression of a key's sequence, offsets or cutoff."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.latest: dict[str, Any] = {"sequence": -1, "offsets": {}}
        self.latest_by_key: dict[str | None, dict[str, Any]] = {}
        self.arrivals: list[float] = []
        self.regressions: list[str] = []
        self.stopped = False

    def run(self) -> None:
        with open_consumer(self._cluster, self._cluster.config.topics.clusterings, {0}) as consumer:
            while not self.stopped:
                if (message := consumer.poll(0.2)) is not None and message.error() is None:
                    self.record_clustering(json.loads(message.value() or b""))

    def record_clustering(self, clustering: dict[str, Any]) -> None:
        key, sequence = clustering.get("key"), clustering["sequence"]
        last = self.latest_by_key.get(key, {"sequence": -1, "offsets": {}})
        if sequence <= last["sequence"]:
            self.regressions.append(f"sequence {sequence} followed {last['sequence']}")
        if not covers_offsets(clustering, {int(partition): at for partition, at in last["offsets"].items()}):
            self.regressions.append(
                f"sequence {sequence} has the offsets {clustering['offsets']} after {last['offsets']}"
            )
        if last.get("cutoff") and datetime.fromisoformat(clustering["cutoff"]) < datetime.fromisoformat(
            last["cutoff"]
        ):
            self.regressions.append(
                f"sequence {sequence} has the cutoff {clustering['cutoff']} after {last['cutoff']}"
            )
        self.latest = self.latest_by_key[key] = clustering
        self.arrivals.append(time.monotonic())
