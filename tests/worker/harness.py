"""A worker as a real process, and kafka-python clients that do not depend on streamproc."""

import json
import signal
import subprocess
import sys
import time
import uuid

import numpy as np
import pytest
from kafka import KafkaConsumer, KafkaProducer, TopicPartition

TIMEOUT_SECONDS = 200  # a first run compiles the kernels


def generate_blobs(n, seed=0, dim=2, groups=8):
    rng = np.random.default_rng(seed)
    centers = np.random.default_rng(99).uniform(-100, 100, (groups, dim))
    return centers[rng.integers(groups, size=n)] + rng.normal(0, 3, (n, dim))


def encode_events(op, points, ids):
    rows = zip(np.asarray(ids).tolist(), points.tolist(), strict=True)
    return [json.dumps({"op": op, "id": id_, "point": point}).encode() for id_, point in rows]


class Stream:
    """A stream with a unique name, and at most one worker process, which runs in `directory`."""

    def __init__(self, broker, directory):
        self.broker = broker
        self.directory = directory
        self.name = f"test-{uuid.uuid4().hex[:12]}"
        self.config = directory / "streamproc.toml"
        self.process = None
        self._producer = None
        self._consumers = {}
        self.write_config()

    def write_config(self, *, shards=1, checkpoint_every="1h", points="dim = 2", kafka="", top=""):
        self.config.write_text(
            f'name = "{self.name}"\nshards = {shards}\ncheckpoint_every = "{checkpoint_every}"\n{top}\n'
            f'[kafka]\n"bootstrap.servers" = "{self.broker}"\n{kafka}\n'
            f'[points]\n{points}\n[clustering]\nk = 8\nevery = "200ms"\n[web]\nport = 0\n'
        )

    def get_topic(self, role):
        return f"{self.name}.{role}"

    def read_log(self):
        return (self.directory / "worker.log").read_text()

    def launch_worker(self):
        with (self.directory / "worker.log").open("wb") as log:
            command = [sys.executable, "-m", "streamproc", "worker", "--verbose"]
            self.process = subprocess.Popen(command, cwd=self.directory, stdout=log, stderr=log)

    def start(self):
        self.launch_worker()
        self.wait_until(lambda: "Reading shard 0" in self.read_log())

    def stop(self, signal_number=signal.SIGTERM):
        self.process.send_signal(signal_number)
        return self.process.wait(TIMEOUT_SECONDS)

    def read_startup_error(self):
        """Launch a worker that must exit with an error, and return its message."""
        self.launch_worker()
        assert self.process.wait(TIMEOUT_SECONDS) == 1, self.read_log()
        assert "Traceback" not in self.read_log()
        return self.read_log().splitlines()[-1]

    def wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not (result := condition()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"the worker exited or timed out:\n{self.read_log()[-4000:]}")
            time.sleep(0.02)
        return result

    def send_records(self, role, values, **options):
        """Write records, and return the offsets that a reader must reach to read them all."""
        if self._producer is None:
            self._producer = KafkaProducer(bootstrap_servers=self.broker, batch_size=200_000, linger_ms=20)
        futures = [self._producer.send(self.get_topic(role), value, **options) for value in values]
        self._producer.flush()
        return {str(sent.partition): sent.offset + 1 for sent in (future.get() for future in futures)}

    def read(self, role):
        """Return the records that have arrived since the last call."""
        if role not in self._consumers:
            self._consumers[role] = KafkaConsumer(
                bootstrap_servers=self.broker,
                auto_offset_reset="earliest",
                fetch_max_wait_ms=50,
                isolation_level="read_committed",
            )
            self._consumers[role].assign([TopicPartition(self.get_topic(role), 0)])
        return [record for records in self._consumers[role].poll(100).values() for record in records]

    def read_history(self, role):
        """Return all records of a topic, parsed as JSON."""
        if role in self._consumers:
            self._consumers.pop(role).close()
        records = self.read(role)
        (end,) = self._consumers[role].end_offsets([TopicPartition(self.get_topic(role), 0)]).values()
        while self._consumers[role].position(TopicPartition(self.get_topic(role), 0)) < end:
            records += self.read(role)
        return [json.loads(record.value) for record in records]

    def wait_for_record(self, role, predicate):
        return self.wait_until(lambda: next(filter(predicate, self.read(role)), None))

    def wait_for_clustering(self, offsets):
        """Return the next published clustering that covers `offsets`."""

        def covers_offsets(record):
            reached = json.loads(record.value)["offsets"]
            return all(reached.get(partition, 0) >= offset for partition, offset in offsets.items())

        return json.loads(self.wait_for_record("clusterings", covers_offsets).value)

    def wait_for_answer(self, request_id):
        return json.loads(
            self.wait_for_record("answers", lambda record: record.key == request_id.encode()).value
        )

    def run_query(self, **query):
        request_id = uuid.uuid4().hex
        self.send_records("queries", [json.dumps({"request_id": request_id, **query}).encode()])
        return self.wait_for_answer(request_id)

    def close(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()
        for client in filter(None, [self._producer, *self._consumers.values()]):
            client.close()
