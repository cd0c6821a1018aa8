"""A table outlives the head of its events topic and the disks of its workers."""

import shutil
import signal
from contextlib import closing, contextmanager

import numpy as np
import pyarrow as pa
import pytest
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, NewTopic, ResourceType
from msgspec.structs import replace

from sketches import Sketch
from streamproc.admin.export import build_merged_sketch
from streamproc.admin.status import fetch_status
from streamproc.batches import build_point_column
from streamproc.errors import ConfigError, UserError
from streamproc.kafka import connection
from streamproc.kafka.history import trim_partition
from streamproc.kafka.producer import ShardFencedError, create_transactional_producer
from streamproc.kafka.scan import fetch_watermarks, open_scan_consumer, scan_forward
from streamproc.kafka.topics import fetch_topic_id, prepare_topics
from streamproc.pipeline.decoders.arrow import write_frames
from streamproc.pipeline.persistence import changelog
from streamproc.pipeline.persistence.topic_store import TopicStore
from streamproc.pipeline.shard_factory import ShardFactory
from tests.worker.tables import configure_table, delete_events, write_points

pytestmark = pytest.mark.kafka

WEEK_OF_RETENTION = {"retention.ms": "604800000"}


class ShardOwner:
    """Acquires shard 0 as a worker would, in the test's process."""

    def __init__(self, config):
        self.store = TopicStore(config)
        assigned, self.reader = ShardFactory(config, prepare_topics(config), self.store).acquire_shard(0)
        self.shard = assigned.shard

    def read_until(self, offsets):
        while self.shard.offsets[0] < offsets["0"]:
            if batch := self.reader.read_batch(0.05):
                self.shard.apply_batch(batch)

    def save_until(self, offsets):
        self.read_until(offsets)
        self.shard.commit()
        self.store.save(self.shard.create_checkpoint())


@contextmanager
def own_shard(config, data_directory):
    owner = ShardOwner(replace(config, data_dir=str(data_directory)))
    with closing(owner.shard), closing(owner.reader):
        yield owner


def build_sketch(points_by_id, **options):
    sketch = Sketch(2, **options)
    sketch.insert(list(points_by_id.values()), ids=list(points_by_id))
    return sketch


def read_changelog_bytes(config):
    topic = config.topics.changelog
    with open_scan_consumer(config, committed=False) as consumer:
        records = scan_forward(consumer, topic, 0, *fetch_watermarks(consumer, topic, 0))
        return b"".join(record.value() for record in records)


def test_worker_starts_a_changelog_when_retention_is_limited_and_fails_over_without_a_disk(stream):
    config = configure_table(stream, checkpoint_every="200ms")
    admin = connection.create_admin_client(config)
    stream.start()
    stream.wait_for_clustering(write_points(stream, {f"id-{i}": [i, 0] for i in range(10)}))
    assert fetch_topic_id(admin, config.topics.changelog) is None  # the events topic keeps everything

    entry = ConfigEntry("retention.ms", "604800000", incremental_operation=AlterConfigOpType.SET)
    resource = ConfigResource(ResourceType.TOPIC, config.topics.events, incremental_configs=[entry])
    admin.incremental_alter_configs([resource])[resource].result()
    stream.wait_until(lambda: "from its index" in stream.read_log())
    stream.stop(signal.SIGKILL)
    delete_events(config, 10)
    shutil.rmtree(stream.directory / "streamproc-data")
    offsets = write_points(stream, {"id-0": None, "id-1": [1, 5], "id-10": [10, 0], "id-11": [11, 0]})
    assert fetch_status(config).problems == []
    expected = {f"id-{i}": [i, 5 * (i == 1)] for i in range(1, 12)}
    assert build_merged_sketch(config).sketch == build_sketch(expected)

    configure_table(
        stream, points="dim = 2\nmax_k = 30\nscale = [1, 2]", kafka=f'"group.id" = "{stream.name}"'
    )
    stream.start()
    assert "from its changelog" in stream.read_log()
    clustering = stream.wait_for_clustering(offsets)
    assert (clustering["points"], clustering["scale"]) == (11, [1, 2])


def test_new_owner_fences_the_old_one_and_ignores_its_open_transaction(stream, tmp_path):
    config = configure_table(stream, 1, WEEK_OF_RETENTION)
    with own_shard(config, tmp_path / "a") as first:
        first.save_until(write_points(stream, {"a": [1, 1], "b": [2, 2]}))
        first.read_until(offsets := write_points(stream, {"a": None, "c": [3, 3]}))
        assert build_merged_sketch(config).sketch == first.shard.sketch
        first.shard.commit()  # the export has not fenced it
        delete_events(config, offsets["0"])
        first.read_until(offsets := write_points(stream, {"b": [4, 4]}))

        crashed = create_transactional_producer(config, f"{config.topics.changelog}-0", 60_000)
        crashed.producer.begin_transaction()
        crashed.write_records(
            config.topics.changelog, 0, [(b"chunk/2", b"\x01uncommitted"), (b"manifest", b"{}")]
        )
        with own_shard(config, tmp_path / "b") as second:
            assert second.shard.sketch == build_sketch({"b": [2, 2], "c": [3, 3]})
            with pytest.raises(ShardFencedError):
                first.shard.commit()
            second.save_until(offsets)
    delete_events(config, offsets["0"])
    with own_shard(config, tmp_path / "a") as third:  # its local index is outdated
        assert third.shard.sketch == build_sketch({"b": [4, 4], "c": [3, 3]})


def test_changelog_starts_from_an_index_that_is_ahead_of_it(stream, tmp_path):
    config = configure_table(stream, 1, WEEK_OF_RETENTION)
    points = {}
    for new_points in (
        {"a": [1, 1], 7: [2, 2]},
        {"b": [3, 3]},
    ):  # first with no changelog, then with a stale one
        points |= new_points
        with own_shard(replace(config, changelog=False), tmp_path / "a") as owner:
            owner.save_until(offsets := write_points(stream, new_points))
        delete_events(config, offsets["0"])
        for directory in (tmp_path / "a", tmp_path / f"empty-{len(points)}"):
            with own_shard(config, directory) as owner:
                assert owner.shard.sketch == build_sketch(points)


def test_deleted_point_is_erased_and_an_incomplete_changelog_is_refused(stream, tmp_path, monkeypatch):
    config = configure_table(stream, 1, WEEK_OF_RETENTION)
    monkeypatch.setattr("streamproc.kafka.history.TRIM_TIMEOUT_SECONDS", 60)
    deleted_bytes = np.float64(1234.5678).tobytes()
    with own_shard(config, tmp_path / "a") as owner:
        owner.save_until(write_points(stream, {"kept": [1, 1], "deleted": [1234.5678, 0]}))
        owner.save_until(offsets := write_points(stream, {"deleted": None}))
        assert deleted_bytes in read_changelog_bytes(config)
        monkeypatch.setattr(changelog, "ERASURE_DELAY_SECONDS", 0)
        owner.shard.commit()  # with no new events
        assert deleted_bytes not in read_changelog_bytes(config)
    delete_events(config, offsets["0"])

    with pytest.raises(ConfigError, match="other settings"):
        ShardOwner(replace(config, points=replace(config.points, dtype="float32")))
    manifest = changelog.ChangelogReader(config, prepare_topics(config), 0).manifest
    admin = connection.create_admin_client(config)
    assert trim_partition(admin, config.topics.changelog, 0, manifest.first_offset + 1)
    with pytest.raises(UserError, match="a replay would lose points"), own_shard(config, tmp_path / "b"):
        pass


def test_changelog_is_trimmed_as_points_are_replaced(stream, tmp_path, monkeypatch):
    config = configure_table(stream, 1, WEEK_OF_RETENTION, points="dim = 256")
    monkeypatch.setattr("streamproc.kafka.history.TRIM_TIMEOUT_SECONDS", 60)
    rng, round_count, round_ids = np.random.default_rng(0), 24, 400
    with own_shard(config, tmp_path / "a") as owner:
        for number in range(round_count):
            # The first ids never change, so only compaction moves them out of the trimmed head.
            ids = np.arange(round_ids) + round_ids * (number > 0)
            table = pa.table({"id": ids, "point": build_point_column(rng.random((round_ids, 256)))})
            owner.read_until(
                offsets := stream.send_records("events", [data for _, data in write_frames(table)])
            )
            owner.shard.commit()
        expected = owner.shard.sketch.copy()
    assert len(read_changelog_bytes(config)) < round_count * round_ids * 256 * 8 / 2
    delete_events(config, offsets["0"])
    with own_shard(config, tmp_path / "b") as owner:
        assert owner.shard.sketch == expected
        assert len(expected) == 2 * round_ids


def test_changelog_topic_with_finite_retention_is_refused(stream):
    config = configure_table(stream, 1, WEEK_OF_RETENTION)
    admin, topic = connection.create_admin_client(config), config.topics.changelog
    admin.create_topics([NewTopic(topic, 1, config=WEEK_OF_RETENTION)])[topic].result()
    with pytest.raises(ConfigError, match=r"would lose live points.*retention\.ms=-1"):
        ShardOwner(config)
