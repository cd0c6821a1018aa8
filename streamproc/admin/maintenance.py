"""What the commands that replace a stream's state share: their lock, and operations on the state's topics."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient, ClusterMetadata, ConfigSource
from confluent_kafka.cimpl import NewTopic

from streamproc.checkpoint import Checkpoint, CheckpointHeader
from streamproc.client.connection import ConnectionPool, TopicInfo
from streamproc.config import Config
from streamproc.errors import KafkaUnavailableError, UserError
from streamproc.kafka import connection, topics
from streamproc.kafka.changelog_topic import prepare_changelog_topic
from streamproc.kafka.retry import is_fatal_error, poll_until
from streamproc.kafka.topic_creation import INFINITE_RETENTION, create_topics
from streamproc.pipeline.modes.table import TableShard
from streamproc.pipeline.persistence.changelog import ChangelogWriter
from streamproc.pipeline.persistence.keyed import create_chain_link
from streamproc.pipeline.persistence.topic_store import TopicStore
from streamproc.snapshot import AnySketch

JOIN_TIMEOUT_SECONDS = 60.0
_LOCK_CONSUMER_PROPERTIES = {
    # Heartbeats continue in the background, however long a step takes.
    "max.poll.interval.ms": 24 * 3600 * 1000,
    # An eager member would wait for a poll at each rebalance, which would block another command's join.
    "partition.assignment.strategy": "cooperative-sticky",
    "auto.offset.reset": "latest",
    "queued.min.messages": 1,
}


@contextmanager
def acquire_state_lock(pool: ConnectionPool) -> Iterator[Callable[[], None]]:
    """Hold a lock by being the only member of a consumer group, so that a crash releases it.

    Yields:
        A function that raises `UserError` if the lock was lost, as after a long suspension of the process.
    """
    config = pool.config
    group_id = f"{config.kafka.get('group.id', config.name)}.reshard"

    def require_members(expected_ids: list[str | None]) -> None:
        if [member.member_id for member in pool.list_group_members(group_id)] != expected_ids:
            raise UserError(
                f"another reshard, import or restore of {config.name} is running, or this one was suspended. "
                "Let it finish, and run this again; one that was killed counts until its session times out"
            )

    require_members([])
    with closing(
        connection.create_consumer(config, _LOCK_CONSUMER_PROPERTIES | {"group.id": group_id})
    ) as consumer:
        member_ids: list[str | None] = []

        def poll_membership() -> list[str | None]:
            message = consumer.poll(0.05)
            if message is not None and (error := message.error()) and is_fatal_error(error):
                raise KafkaException(error)
            return member_ids[:1]

        consumer.subscribe(
            [config.topics.events], on_assign=lambda *_: member_ids.append(consumer.memberid())
        )
        if not (own_ids := poll_until(poll_membership, JOIN_TIMEOUT_SECONDS, 0)):
            raise KafkaUnavailableError(
                f"cannot join the group {group_id}; check the broker, and run this again"
            )
        # If two commands start together, the later one to join detects the other here.
        require_members(own_ids)
        try:
            yield lambda: require_members(own_ids)
        except OSError as error:
            raise UserError(
                f"a file operation failed: {error}. If TMPDIR is full, set it to a larger disk, and run this again"
            ) from None


def require_no_workers(pool: ConnectionPool) -> None:
    if workers := pool.list_group_members(pool.config.worker_group_id):
        hosts = ", ".join(sorted({worker.host for worker in workers}))
        raise UserError(
            f"workers of {pool.config.name} are running ({len(workers)}, on {hosts}). Stop them all "
            "and run this again; one that was killed counts until its session times out"
        )


def clone_topic(
    admin: AdminClient, cluster: ClusterMetadata, source: str, name: str, partition_count: int
) -> None:
    """Create the topic `name` with the replication factor and settings of the topic `source`."""
    settings = {
        key: entry.value
        for key, entry in topics.fetch_topic_settings(admin, source).items()
        if ConfigSource(entry.source) == ConfigSource.DYNAMIC_TOPIC_CONFIG and entry.value is not None
    }
    replication_factor = len(cluster.topics[source].partitions[0].replicas)
    create_topics(
        admin, [NewTopic(name, partition_count, replication_factor, config=settings | INFINITE_RETENTION)]
    )
    if topics.get_partition_count(topics.wait_for_leaders(admin, [name]), name) != partition_count:
        raise UserError(f"another program created the topic {name} meanwhile; stop it, and run this again")


def delete_topic(pool: ConnectionPool, topic: TopicInfo | None) -> None:
    """Delete by id, so that a run which was suspended cannot delete a topic that a later run has created."""
    if topic is None:
        return

    def is_deleted() -> bool:
        current = pool.describe_topic(topic.name)
        return current is None or current.topic_id != topic.topic_id

    pool.delete_topic(topic.topic_id)
    if not poll_until(is_deleted, connection.REQUEST_TIMEOUT_SECONDS):
        raise UserError(f"the topic {topic.name} still exists after its deletion; run this again")


def save_checkpoint(config: Config, header: CheckpointHeader, sketch: AnySketch) -> None:
    """Write the first checkpoint of a shard to the state topic of `config`."""
    link = create_chain_link() if config.mode_traits.is_keyed else None
    store, checkpoint = TopicStore(config), Checkpoint(header, sketch.to_bytes(), link)
    # Saved twice, because the events may have been deleted and a corrupt checkpoint needs a fallback.
    store.save(checkpoint)
    store.save(checkpoint)


def save_table(config: Config, admin: AdminClient, shard: TableShard) -> None:
    """Write the index of `shard` to the changelog, which is created if necessary, and then its checkpoint."""
    prepare_changelog_topic(config, admin)
    ChangelogWriter(config, admin, shard.number).write_changes(shard)
    save_checkpoint(config, shard.create_header(), shard.sketch)
