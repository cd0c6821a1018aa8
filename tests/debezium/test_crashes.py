"""A real connector, set up by `streamproc init --debezium`, gives the sketch of `SELECT *` even across crashes."""

import csv
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from confluent_kafka import Consumer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from examples.debezium import services
from sketches import Sketch
from streamproc.batches import RecordBatch
from streamproc.config import load_config
from streamproc.pipeline.decoders.debezium import TableTruncatedError
from streamproc.pipeline.decoders.dispatch import create_decoder
from tests.debezium.helpers import apply_changes

STREAMPROC = [sys.executable, "-m", "streamproc"]
PARTITION_COUNT = 3
ROW_COUNT = 2000
ORDERS_SQL = """
CREATE TABLE orders (
    id bigserial PRIMARY KEY,
    lon float8 NOT NULL DEFAULT random() * 40 - 10,
    lat float8 NOT NULL DEFAULT random() * 25 + 35,
    total numeric(10, 2) NOT NULL,
    status text NOT NULL DEFAULT 'new'
);
"""
INSERT = "INSERT INTO orders (total) SELECT random() * 200 - 20 FROM generate_series(1, {rows});"
CHANGE = """
UPDATE orders SET lon = lon + 1, total = total + 0.5 WHERE random() < 0.2;
UPDATE orders SET status = 'sent' WHERE random() < 0.1;
UPDATE orders SET id = DEFAULT WHERE random() < 0.02;
DELETE FROM orders WHERE random() < 0.2;
"""


# The embeddings are stored out of line, as a pgvector of this size is, and the keys exceed float64's precision.
DOCUMENTS_SQL = """
CREATE TABLE documents (id numeric(30) PRIMARY KEY, views int DEFAULT 9, embedding float8[]);
ALTER TABLE documents ALTER embedding SET STORAGE EXTERNAL;
INSERT INTO documents VALUES (99, 1, array_fill(99, ARRAY[600]));
"""
DOCUMENT_CHANGES = """
TRUNCATE documents;
INSERT INTO documents SELECT 1e20 + n, 1, array_fill(n, ARRAY[600]) FROM generate_series(1, 5) n;
UPDATE documents SET views = 2 WHERE id = 1e20 + 1;
UPDATE documents SET id = 7 WHERE id = 1e20 + 2;
UPDATE documents SET embedding = NULL WHERE id = 1e20 + 3;
UPDATE documents SET views = NULL WHERE id = 1e20 + 4;
"""
DOCUMENT_RECORD_COUNT = 13  # the snapshot, the truncation, 5 inserts, 3 updates, and 3 for the change of key


class TopicWatcher:
    """Reads Debezium's topic, to track the connector's progress."""

    def __init__(self, broker, topic, partition_count):
        self._consumer = Consumer({"bootstrap.servers": broker, "group.id": "watch", "fetch.wait.max.ms": 10})
        self._consumer.assign([TopicPartition(topic, partition, 0) for partition in range(partition_count)])
        self.keys, self.values = [], []
        self.op_counts = Counter()
        self.ids = set()

    def poll_records(self):
        while messages := [message for message in self._consumer.consume(5000, 0.1) if not message.error()]:
            for message in messages:
                self.keys.append(message.key())
                self.values.append(message.value())
                if message.key() and message.value():
                    self.op_counts[json.loads(message.value())["payload"]["op"]] += 1
                    self.ids.add(json.loads(message.key())["id"])
        return self

    def close(self):
        self._consumer.close()


def initialize_stream(directory, broker, database, name, table, *options):
    """Run `streamproc init --debezium` and its SQL, and return its connector settings."""
    directory.mkdir(exist_ok=True)
    arguments = ["init", name, "--debezium", f"{name}.public.{table}", "--broker", broker, *options]
    subprocess.run([*STREAMPROC, *arguments], cwd=directory, check=True)
    return database.prepare_connector(directory, name)


def check_documents(directory, broker, database, connect):
    """Check each change that Debezium's defaults would hide, on a topic that the connector creates."""
    config = load_config(directory / "streamproc.toml")
    admin = AdminClient({"bootstrap.servers": broker})
    connect.wait_until("the topic", lambda: config.topics.events in admin.list_topics().topics)
    with closing(TopicWatcher(broker, config.topics.events, 1)) as watcher:
        connect.wait_until("the snapshot", lambda: watcher.poll_records().values)
        database.execute_sql(DOCUMENT_CHANGES)
        connect.wait_until("the changes", lambda: len(watcher.poll_records().values) >= DOCUMENT_RECORD_COUNT)
    expected = Sketch(**config.get_sketch_options())
    expected.insert([[1] * 600, [2] * 600, [5] * 600], ids=[10**20 + 1, 7, 10**20 + 5], weights=[2, 1, 1])
    records = RecordBatch(watcher.values, watcher.keys)
    with pytest.raises(TableTruncatedError) as truncation:
        create_decoder(config).decode_batch(records)
    remaining = list(zip(watcher.keys, watcher.values, strict=True))[truncation.value.index + 1 :]
    compacted = list(dict(remaining).items())
    for pairs in (remaining, compacted):
        sketch_bytes, reasons = apply_changes(pairs, {"vector": "embedding", "dim": 600, "weight": "views"})
        assert sketch_bytes == expected.to_bytes()
        assert reasons[-2:] == ["`embedding` has no value", "the weight `views` has no value"]


def change_orders(directory, broker, database, watcher, connector, documents_connector):
    def apply_random_changes():
        database.execute_sql(INSERT.format(rows=ROW_COUNT // 4) + CHANGE)

    def wait_for_connector(connect):
        # Enough new rows that every partition gets one, which marks its end.
        ids = set(
            map(int, database.execute_sql(INSERT.format(rows=40).replace(";", " RETURNING id")).split())
        )
        connect.wait_until("the last changes", lambda: ids <= watcher.poll_records().ids)

    # A snapshot of the table, then inserts, updates and deletes. The block ends with SIGKILL.
    with services.start_connect(directory, broker, connector, documents_connector) as connect:
        connect.wait_until("the snapshot", lambda: watcher.poll_records().op_counts["r"] >= ROW_COUNT)
        check_documents(directory / "documents", broker, database, connect)
        apply_random_changes()
        wait_for_connector(connect)
        connect.wait_until("saved offsets", (directory / "connect.offsets").exists)
        create_count = watcher.op_counts["c"]
        apply_random_changes()
        connect.wait_until("more changes", lambda: watcher.poll_records().op_counts["c"] > create_count)
    apply_random_changes()
    # The connector restarts, and repeats the records whose offsets it had not saved.
    with services.start_connect(directory, broker, connector) as connect:
        wait_for_connector(connect)
    # A second snapshot, and more changes.
    read_count = watcher.op_counts["r"] + int(database.execute_sql("SELECT count(*) FROM orders"))
    with services.start_connect(directory, broker, connector | {"snapshot.mode": "always"}) as connect:
        connect.wait_until("the second snapshot", lambda: watcher.poll_records().op_counts["r"] >= read_count)
        apply_random_changes()
        wait_for_connector(connect)


def check_sketch_equals_table(directory, database, worker):
    config = load_config(directory / "streamproc.toml")
    rows = list(
        csv.DictReader(database.execute_sql("COPY (SELECT * FROM orders) TO STDOUT CSV HEADER").splitlines())
    )
    expected = Sketch(**config.get_sketch_options())
    points = [[float(row[column]) for column in config.points.columns] for row in rows]
    expected.insert(points, ids=[int(row["id"]) for row in rows])

    answer = json.loads(subprocess.check_output([*STREAMPROC, "query", "--k", "5", "--json"], cwd=directory))
    assert answer["points"] == len(rows)

    # Export only the checkpoints, so that this checks the worker's sketch and not a replay of the topic.
    def is_checkpointed():
        status = json.loads(subprocess.check_output([*STREAMPROC, "status", "--json"], cwd=directory))
        return not any(shard["checkpoint_lag"] for shard in status["shards"])

    worker.wait_until("the last checkpoints", is_checkpointed)
    subprocess.run([*STREAMPROC, "export", "--checkpoints-only", "orders.sketch"], cwd=directory, check=True)
    assert Sketch.load(directory / "orders.sketch").to_bytes() == expected.to_bytes()


def require_servers():
    if not (services.find_postgres_binaries() and shutil.which("java") and shutil.which("mvn")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs PostgreSQL's server, Java and Maven")


@pytest.mark.kafka
def test_sketch_equals_select_star(broker, monkeypatch):
    require_servers()
    for name, value in {"SHARDS": "2", "CHECKPOINT_EVERY": "1s", "WEB_PORT": "0"}.items():
        monkeypatch.setenv(f"STREAMPROC_{name}", value)
    with ExitStack() as stack:
        # Not under tmp_path, which PostgreSQL's own user may be unable to enter.
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shop_")))
        name, topic = directory.name, f"{directory.name}.public.orders"
        database = stack.enter_context(services.run_postgres(directory))
        database.execute_sql(ORDERS_SQL + INSERT.format(rows=ROW_COUNT) + DOCUMENTS_SQL)
        connector = initialize_stream(
            directory, broker, database, name, "orders", "--columns", "lon,lat,total"
        )
        options = ["--columns", "embedding", "--dim", "600", "--weight", "views"]
        documents_connector = initialize_stream(
            directory / "documents", broker, database, f"{name}_documents", "documents", *options
        )
        admin = AdminClient({"bootstrap.servers": broker})
        admin.create_topics([NewTopic(topic, PARTITION_COUNT, config={"cleanup.policy": "compact"})])[
            topic
        ].result()
        watcher = stack.enter_context(closing(TopicWatcher(broker, topic, PARTITION_COUNT)))
        worker = stack.enter_context(services.Service([*STREAMPROC, "worker"], directory / "worker.log"))
        change_orders(directory, broker, database, watcher, connector, documents_connector)
        check_sketch_equals_table(directory, database, worker)
