"""`import`, `backup`, `restore` and `reshard` of tables. Shards are opened as a worker opens them."""

import json
import time
from contextlib import closing

import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import NewTopic

from sketches import KeyedSketch, Sketch
from streamproc.admin import reshard
from streamproc.checkpoint import find_lagging_partition
from streamproc.errors import UserError
from streamproc.kafka import topics
from streamproc.pipeline.consumers.events import read_until
from streamproc.pipeline.modes.restore import create_empty_sketch
from streamproc.pipeline.persistence.topic_store import TopicStore
from streamproc.pipeline.shard_factory import ShardFactory
from tests.admin.test_backup import crash_after
from tests.admin.test_reshard import SimulatedCrash

pytestmark = pytest.mark.kafka


def configure_table(stream, shards, top="", points="", records=""):
    top = f'mode = "table"\ndata_dir = "{stream.directory / "data"}"\n{top}'
    stream.write_config(
        shards=shards, top=top, points=f'columns = ["x", "y"]\n{points}\n[records]\n{records}'
    )


def create_events_topic(stream):
    topic = stream.get_topic("events")
    stream.admin.create_topics([NewTopic(topic, 4, config={"retention.ms": "-1"})])[topic].result()
    topics.wait_for_leaders(stream.admin, [topic])


def create_rows(ids, y, **fields):
    return {id_: {"id": id_, "x": index, "y": y, **fields} for index, id_ in enumerate(ids)}


def write_snapshot(stream, rows):
    (path := stream.directory / "snapshot.jsonl").write_text("\n".join(map(json.dumps, rows.values())))
    return path


def send_changes(stream, table, changes, format_key=str):
    """Apply `changes`, in which None is a deletion, to `table` and the topic. The partitioner is CRC-32."""
    producer = Producer({"bootstrap.servers": stream.broker})
    for id_, row in changes.items():
        producer.produce(stream.get_topic("events"), row and json.dumps(row), format_key(id_))
    producer.flush()
    table |= changes


def build_expected_sketch(table, **options):
    rows = list(filter(None, table.values()))
    keys = {"keys": [row["city"] for row in rows]} if "city" in rows[0] else {}
    sketch = (KeyedSketch if keys else Sketch)(2, **options)
    sketch.insert([[row["x"], row["y"]] for row in rows], [row["id"] for row in rows], **keys)
    return sketch


def run_shards(stream):
    """Acquire, catch up and save each shard, and return the sum of their sketches."""
    config, store = stream.settings, TopicStore(stream.settings)
    total = create_empty_sketch(config)
    with closing(ShardFactory(config, stream.create_topics(), store)) as factory:
        for number in range(config.shards):
            assigned, reader = factory.acquire_shard(number)
            shard, backlog = assigned.shard, assigned.backlog
            with closing(reader):
                for batch in read_until(
                    reader, lambda s=shard, b=backlog: find_lagging_partition(s.offsets, b) is None
                ):
                    assert shard.apply_batch(batch) == []
            shard.commit()
            total += shard.sketch
    return total


def test_snapshot_with_text_ids_is_imported_and_moved(stream, tmp_path):
    def format_key(id_):
        return json.dumps({"id": id_})

    ids, table = [f"order-{number}" for number in range(60)], {}
    configure_table(stream, 2)
    create_events_topic(stream)
    send_changes(stream, table, create_rows(ids[:40], 0), format_key)
    run_shards(stream)  # leaves indexes that must not outlive the import
    table = create_rows(ids, 1)
    path = write_snapshot(stream, table)
    assert "placed by crc32" in stream.run_command(
        "import", path, "--start", "latest", "--partitioner", "murmur2", code=1
    )
    output = stream.run_command("import", path, "--start", "latest")
    assert "60 points" in output and "crc32" in output
    send_changes(stream, table, create_rows(ids[30:50], 2) | dict.fromkeys(ids[50:55]), format_key)
    assert run_shards(stream) == build_expected_sketch(table)
    assert "text ids" in stream.run_command("reshard", 4, code=1)

    send_changes(stream, table, dict.fromkeys(ids[:5]), format_key)
    path = tmp_path / "table.backup"
    assert "50 points" in stream.run_command("backup", path)
    with closing(stream.create_sibling()) as moved:
        configure_table(moved, 2)
        moved.run_command("restore", path)
        send_changes(moved, table, create_rows(ids[20:40], 3) | dict.fromkeys(ids[5:10]), format_key)
        moved.run_command("export", path := tmp_path / "table.sketch")
        assert Sketch.load(path) == build_expected_sketch(table)
        moved.delete_topic("changelog")
        with pytest.raises(UserError, match="started from an import or a backup"):
            run_shards(moved)


def test_expiring_keyed_table_is_resharded_without_its_history(stream, monkeypatch):
    settings = {
        "top": 'key_by = "city"\nwindow = "1h"',
        "points": "store_ids = true",
        "records": 'timestamp = "ts"',
    }
    text_ids = [f"rider-{number}" for number in range(12)]
    configure_table(stream, 1, **settings)
    create_events_topic(stream)
    now = round(time.time())
    table = create_rows([*range(-20, 20), *text_ids], 0, city="Oslo", ts=now - 60)
    path = write_snapshot(stream, table | create_rows([99], 0, city="Bern", ts=now - 4000))
    stream.run_command("import", path)
    send_changes(
        stream,
        table,
        create_rows(range(10, 30), 1, city="Bern", ts=now - 50) | dict.fromkeys([-20, *text_ids[:2]]),
    )
    run_shards(stream)
    stream.expire_events()
    for name in ("clone_topic", "delete_topic", "save_table"):
        with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
            crash_after(patch, reshard, name)
            stream.run_command("reshard", 4)
    assert "holding 59 points" in stream.run_command("reshard", 3)
    configure_table(stream, 3, **settings)
    send_changes(
        stream,
        table,
        create_rows([*range(-10, 15), *text_ids[2:8]], 2, city="Rome", ts=now - 40)
        | dict.fromkeys(range(20, 25)),
    )
    # Older than their deletions.
    send_changes(stream, {}, create_rows(text_ids[:2], 3, city="Rome", ts=now - 30))
    assert run_shards(stream) == build_expected_sketch(table, store_ids=True)
