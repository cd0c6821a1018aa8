"""Replaces a stream's state for `import` and `restore`, so that no worker ever starts on a part of it.

1. Take the lock, and verify that no worker runs and that any existing state may be replaced.
2. Create the progress topic, NAME.state-replacement. No worker starts while it exists.
3. Recreate the state topic and delete the changelog. The new topic id stops a worker that was only suspended.
4. Save the new shards.
5. Verify that no worker has started or written, and delete the progress topic.

The command's input is validated before step 2. It is a file, so the steps can be repeated from it at any time.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager

import msgspec
from confluent_kafka.admin import AdminClient, ClusterMetadata

from streamproc.admin import maintenance
from streamproc.admin.status import MANIFEST_CONSUMER_PROPERTIES, read_latest_header
from streamproc.checkpoint import CheckpointHeader, StreamIdentity
from streamproc.client.connection import ConnectionPool
from streamproc.config import Config
from streamproc.errors import ConfigError, UserError
from streamproc.kafka import connection, topics
from streamproc.kafka.producer import RecordProducer
from streamproc.kafka.retry import FAILOVER_SECONDS
from streamproc.kafka.scan import (
    fetch_committed_end_offsets,
    fetch_watermarks,
    open_scan_consumer,
    scan_forward,
)
from streamproc.kafka.topic_creation import TopicLayout, create_missing_topics, plan_topics
from streamproc.pipeline.modes.table import TableShard
from streamproc.snapshot import AnySketch


class StateReplacement:
    """The steps from 2 on. Create it with `replace_state`, call `begin`, and save the shards.

    Attributes:
        identity: The identity that the new state must have.
        partition_count: The number of partitions of the events topic.
    """

    def __init__(self, pool: ConnectionPool, admin: AdminClient, require_lock: Callable[[], None]) -> None:
        self.config, self.admin = pool.config, admin
        self._pool, self._require_lock = pool, require_lock
        self._progress_topic = topics.get_restore_topic(self.config)
        self._saved_headers: dict[int, CheckpointHeader] = {}
        cluster = self._fetch_metadata()
        topics.require_no_reshard(self.config, cluster)
        self._require_exclusive_access()
        self._is_resumed = self._progress_topic in cluster.topics
        self._existing_topics = [
            topic
            for topic in (self.config.topics.changelog, self.config.topics.state)
            if topic in cluster.topics
        ]
        self.identity = topics.fetch_stream_identity(self.config, admin, cluster)
        self.partition_count = topics.get_partition_count(cluster, self.config.topics.events)

    def is_same_topic(self, saved: StreamIdentity) -> bool:
        """Return whether the offsets of a state with the identity `saved` refer to this events topic."""
        return (saved.cluster_id, saved.topic_id) == (self.identity.cluster_id, self.identity.topic_id)

    def require_no_state(self) -> None:
        """Raise `UserError` if the stream has state, other than that of an unfinished replacement."""
        for topic in [] if self._is_resumed else self._existing_topics:
            if any(fetch_committed_end_offsets(self.admin, topic, FAILOVER_SECONDS).values()):
                raise UserError(
                    f"the stream {self.config.name} already has state in {topic}, so nothing was changed. To discard "
                    "that state, pass --replace, preferably after `streamproc backup`. To keep it, use another name"
                )

    def encode_progress(self, key: str, value: object) -> tuple[bytes, bytes]:
        """Return the record of the progress topic that stores `value` under `key`, for this events topic only."""
        return f"{self.identity.topic_id} {key}".encode(), msgspec.json.encode(value)

    def read_progress[T](self, key: str, value_type: type[T]) -> T | None:
        """Return the last value that an interrupted run has stored under `key`, or None."""
        if not self._is_resumed:
            return None
        (record_key, _), topic = self.encode_progress(key, None), self._progress_topic
        with open_scan_consumer(self.config) as consumer:
            records = scan_forward(consumer, topic, 0, *fetch_watermarks(consumer, topic, 0))
            values = [record.value() or b"" for record in records if record.key() == record_key]
        return msgspec.json.decode(values[-1], type=value_type) if values else None

    def begin(self, progress: Mapping[str, object]) -> None:
        """Store `progress` for `read_progress`, and then discard the stream's state."""
        config, admin, state_topic = self.config, self.admin, self.config.topics.state
        old_topics = list(map(self._pool.describe_topic, self._existing_topics))
        self._require_exclusive_access()
        if not self._is_resumed:
            # The progress topic keeps the settings of the state topic while that is deleted.
            if state_topic in self._existing_topics:
                maintenance.clone_topic(admin, self._fetch_metadata(), state_topic, self._progress_topic, 1)
            else:
                _create_topics(
                    config,
                    admin,
                    {self._progress_topic: plan_topics(config)[state_topic]._replace(partition_count=1)},
                )
        if progress:
            records = [self.encode_progress(*item) for item in progress.items()]
            RecordProducer(config, {}).write_records(self._progress_topic, 0, records)
        self._require_exclusive_access()
        for topic in old_topics:
            maintenance.delete_topic(self._pool, topic)
        cluster = topics.wait_for_leaders(admin, [self._progress_topic])
        maintenance.clone_topic(admin, cluster, self._progress_topic, state_topic, config.shards)
        _create_topics(config, admin, plan_topics(config))

    def save_sketch(self, header: CheckpointHeader, sketch: AnySketch) -> None:
        """Save a shard of events mode."""
        self._require_lock()
        maintenance.save_checkpoint(self.config, header, sketch)
        self._saved_headers[header.shard] = header

    def save_table(self, shard: TableShard) -> None:
        """Save a shard of table mode."""
        self._require_lock()
        maintenance.save_table(self.config, self.admin, shard)
        self._saved_headers[shard.number] = shard.create_header()

    def finish(self) -> None:
        """Verify the saved shards, and let workers start."""
        progress_topic, state_topic = (
            self._pool.describe_topic(self._progress_topic),
            self.config.topics.state,
        )
        # A worker that started before step 2 is now in the group, or has written a checkpoint.
        self._require_exclusive_access()
        with closing(connection.create_consumer(self.config, MANIFEST_CONSUMER_PROPERTIES)) as consumer:
            for number in range(self.config.shards):
                latest = read_latest_header(consumer, state_topic, number)
                if (latest and latest[0]) != self._saved_headers.get(number):
                    raise UserError(
                        f"a worker wrote to {state_topic} meanwhile. Stop them all and run this again"
                    )
        maintenance.delete_topic(self._pool, progress_topic)

    def _require_exclusive_access(self) -> None:
        self._require_lock()
        maintenance.require_no_workers(self._pool)

    def _fetch_metadata(self) -> ClusterMetadata:
        return self.admin.list_topics(timeout=connection.REQUEST_TIMEOUT_SECONDS)


def _create_topics(config: Config, admin: AdminClient, layouts: Mapping[str, TopicLayout]) -> None:
    cluster = admin.list_topics(timeout=connection.REQUEST_TIMEOUT_SECONDS)
    create_missing_topics(admin, cluster, layouts, config.worker_group_id)
    topics.wait_for_leaders(admin, layouts)


@contextmanager
def replace_state(
    config: Config, *, overwrites: bool, events_layout: TopicLayout | None = None
) -> Iterator[StateReplacement]:
    """Yield a replacement under the stream's lock, and finish it if the `with` block succeeds.

    Args:
        config: The stream's configuration.
        overwrites: Whether existing state may be discarded.
        events_layout: The layout of the events topic if that is missing, by default the one that a worker creates.

    Raises:
        UserError: Workers or another command are running, the stream has state, or Kafka failed.
    """
    if config.mode_traits.requires_ids and config.changelog is False:
        raise ConfigError(
            "a table's rows reach the workers through its changelog, but changelog = false; remove that setting"
        )
    topic = config.topics.events
    with connection.translate_kafka_errors(config), closing(ConnectionPool(config)) as pool:
        admin, _ = topics.connect_to_cluster(config)
        # The lock subscribes to the events topic.
        _create_topics(config, admin, {topic: events_layout or plan_topics(config)[topic]})
        topics.validate_events_topic(config, topics.fetch_topic_settings(admin, topic))
        with maintenance.acquire_state_lock(pool) as require_lock:
            replacement = StateReplacement(pool, admin, require_lock)
            if not overwrites:
                replacement.require_no_state()
            yield replacement
            replacement.finish()
