import uuid

import pytest
from click.testing import CliRunner
from confluent_kafka import OFFSET_END, Producer, TopicPartition
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

from sketches import Sketch
from streamproc.cli import main
from streamproc.config import load_config
from streamproc.kafka import connection, topics
from tests.worker.harness import Stream, encode_events, generate_blobs


class AdminStream(Stream):
    """A stream that keeps a reference sketch of the events sent, and runs commands in this process."""

    def __init__(self, broker, directory):
        super().__init__(broker, directory)
        self.expected = Sketch(dim=2)
        self.admin = connection.create_admin_client(self.settings)
        self._round_count = 0

    @property
    def settings(self):
        return load_config(self.config)

    def create_topics(self):
        return topics.prepare_topics(self.settings)

    def create_sibling(self, broker=None):
        """Return a stream with another name that continues this one's rounds of events and reference sketch."""
        (directory := self.directory / uuid.uuid4().hex).mkdir()
        sibling = AdminStream(broker or self.broker, directory)
        sibling.expected, sibling._round_count = self.expected.copy(), self._round_count
        return sibling

    def run_command(self, *arguments, code=0):
        result = CliRunner().invoke(
            main, [*map(str, arguments), "--config", str(self.config)], catch_exceptions=False
        )
        assert result.exit_code == code, result.output
        return result.output

    def send_event_round(self):
        """Send 400 insertions, 100 deletions from the previous round and one invalid record to 4 partitions."""
        first_id, self._round_count = 1000 * self._round_count, self._round_count + 1
        points, ids = generate_blobs(400, seed=first_id), range(first_id, first_id + 400)
        values = [*encode_events("insert", points, ids), b"not an event"]
        self.expected.insert(points, list(ids))
        if first_id:
            points, ids = (
                generate_blobs(400, seed=first_id - 1000)[:100],
                range(first_id - 1000, first_id - 900),
            )
            values += encode_events("delete", points, ids)
            self.expected.delete(points, list(ids))
        offsets = {}
        for partition in range(4):
            offsets |= self.send_records("events", values[partition::4], partition=partition)
        return offsets

    def run_worker_round(self):
        """Run a worker over one more round of events, and return its clustering."""
        self.start()
        clustering = self.wait_for_clustering(self.send_event_round())
        assert self.stop() == 0
        return clustering

    def export_sketch_bytes(self, *options):
        self.run_command("export", self.directory / "out.sketch", *options)
        return Sketch.load(self.directory / "out.sketch").to_bytes()

    def expire_events(self):
        positions = [
            TopicPartition(self.get_topic("events"), partition, OFFSET_END) for partition in range(4)
        ]
        for result in self.admin.delete_records(positions).values():
            result.result()

    def alter_topic(self, role, name, value):
        entry = ConfigEntry(name, value, incremental_operation=AlterConfigOpType.SET)
        resource = ConfigResource("topic", self.get_topic(role), incremental_configs=[entry])
        self.admin.incremental_alter_configs([resource])[resource].result()
        while self.admin.describe_configs([resource])[resource].result()[name].value != value:
            pass

    def delete_topic(self, role):
        self.admin.delete_topics([self.get_topic(role)])[self.get_topic(role)].result()
        while self.get_topic(role) in self.admin.list_topics().topics:
            pass

    def begin_transaction(self):
        producer = Producer({"bootstrap.servers": self.broker, "transactional.id": uuid.uuid4().hex})
        producer.init_transactions()
        producer.begin_transaction()
        return producer


@pytest.fixture
def stream(broker, tmp_path):
    stream = AdminStream(broker, tmp_path)
    yield stream
    stream.close()
