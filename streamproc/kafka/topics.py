"""Preparing a stream's topics, and detecting topic settings and changes that would make its results wrong."""

import copy
import logging
import time
from collections.abc import Collection

import msgspec
from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient, ClusterMetadata, ConfigEntry, ConfigResource, ResourceType

from streamproc.checkpoint import StreamIdentity
from streamproc.config import Config
from streamproc.errors import ConfigError, KafkaUnavailableError, UserError
from streamproc.kafka import connection
from streamproc.kafka.connection import REQUEST_TIMEOUT_SECONDS
from streamproc.kafka.retry import choose_exception_type, get_error_code, poll_until, retry_request
from streamproc.kafka.scan import UNKNOWN_TOPIC_CODES, describe_topic
from streamproc.kafka.topic_creation import INFINITE_RETENTION, create_missing_topics, plan_topics

log = logging.getLogger(__name__)

GUARD_TIMEOUT_SECONDS = 1.0  # for each request that `TopicGuard` makes


def prepare_topics(config: Config) -> StreamIdentity:
    """Create the missing topics, validate the existing ones, and return the identity for checkpoints.

    Raises:
        ConfigError: A topic's partition count or settings conflict with `config`.
        KafkaUnavailableError: The brokers are unreachable or still starting.
        UserError: A reshard, import or restore is in progress, or the cluster denies a request.
    """
    admin, cluster = connect_to_cluster(config)
    require_complete_state(config, cluster)
    layouts = plan_topics(config)
    create_missing_topics(admin, cluster, layouts, config.worker_group_id)
    cluster = wait_for_leaders(admin, layouts)
    state_topic = config.topics.state
    if (shard_count := get_partition_count(cluster, state_topic)) != config.shards:
        raise ConfigError(
            f"shards is {config.shards}, but {state_topic} was made for {shard_count}. "
            f"Set shards = {shard_count}, or stop the workers and run `streamproc reshard {config.shards}`"
        )
    try:
        validate_events_topic(config, fetch_topic_settings(admin, config.topics.events))
        _validate_state_topic(config, fetch_topic_settings(admin, state_topic))
    except KafkaException as error:
        raise choose_exception_type(error)(
            f"cannot read the settings of {config.topics.events} and {state_topic}: "
            f"{connection.describe_error(error)}. Check the broker, and allow this user DescribeConfigs on both"
        ) from None
    return fetch_stream_identity(config, admin, cluster)


class TopicGuard:
    """Detects changes to the topics of a running worker. Create it directly after `prepare_topics`."""

    def __init__(self, config: Config, identity: StreamIdentity) -> None:
        self._config = config
        self._identity = identity
        self._admin = connection.create_admin_client(config)
        self._state_topic_id: str | None = None
        self.check_topics()

    def check_topics(self) -> None:
        """Raise `UserError` if continuing could give wrong results. An unreachable broker is not an error."""
        try:
            self._check_events_topic()
            self._check_state_topic()
        except KafkaException as error:
            log.debug("Cannot check the topics now: %s", connection.describe_error(error))

    def _check_events_topic(self) -> None:
        topics, expected_id = self._config.topics, self._identity.topic_id
        if (topic_id := self._confirm_topic_id(topics.events, expected_id)) != expected_id:
            change = "deleted" if topic_id is None else "deleted and created again"
            raise UserError(
                f"the events topic {topics.events} has been {change}, so the sketch no longer describes it. "
                f"Keep {topics.state}, which now holds the only copy of the sketch. "
                "To start over, give the stream another name"
            )
        settings = fetch_topic_settings(self._admin, topics.events, GUARD_TIMEOUT_SECONDS)
        validate_events_topic(self._config, settings)

    def _check_state_topic(self) -> None:
        state_topic = self._config.topics.state
        topic_id = self._confirm_topic_id(state_topic, self._state_topic_id)
        self._state_topic_id = self._state_topic_id or topic_id
        staging_topic = get_staging_config(self._config).topics.state
        # The staging topic is described last, because this user may not be authorised to describe it.
        if (
            topic_id is None
            or topic_id != self._state_topic_id
            or fetch_topic_id(self._admin, staging_topic, GUARD_TIMEOUT_SECONDS)
        ):
            raise UserError(
                f"the stream has been resharded or restored, or {state_topic} deleted, since this worker started. "
                "Let any such command finish, set shards to match, and start the worker again"
            )

    def _confirm_topic_id(self, topic: str, expected_id: str | None) -> str | None:
        """Fetch an unexpected id a second time, since a broker that has just started can have stale metadata."""
        topic_id = fetch_topic_id(self._admin, topic, GUARD_TIMEOUT_SECONDS)
        if topic_id is not None and expected_id in (None, topic_id):
            return topic_id
        time.sleep(GUARD_TIMEOUT_SECONDS)
        return fetch_topic_id(self._admin, topic, GUARD_TIMEOUT_SECONDS)


def get_staging_config(config: Config) -> Config:
    """Return the configuration whose state topic holds the merged shards. It exists only during a reshard."""
    staging_config = copy.copy(config)
    # This bypasses validation, because a name of the maximum length leaves no room for the suffix.
    msgspec.structs.force_setattr(staging_config, "name", f"{config.name}.reshard")
    return staging_config


def get_restore_topic(config: Config) -> str:
    """Return the topic that exists only while an import or a restore replaces the stream's state."""
    return f"{config.name}.state-replacement"


def require_complete_state(config: Config, cluster: ClusterMetadata) -> None:
    """Raise `UserError` if a reshard, an import or a restore has started and not finished."""
    require_no_reshard(config, cluster)
    require_no_restore(config, cluster)


def require_no_restore(config: Config, cluster: ClusterMetadata) -> None:
    """Raise `UserError` if the topic of an import or a restore exists."""
    if (topic := get_restore_topic(config)) in cluster.topics:
        raise UserError(
            f"an import or a restore of {config.name} is under way or was interrupted, since {topic} exists. "
            "Let it finish, or run the same command again"
        )


def require_no_reshard(config: Config, cluster: ClusterMetadata) -> None:
    """Raise `UserError` if the staging topic of a reshard exists."""
    if (topic := get_staging_config(config).topics.state) in cluster.topics:
        raise UserError(
            f"a reshard of {config.name} is under way or was interrupted, and {topic} holds its sketch. "
            "Let it finish, or run `streamproc reshard N` again"
        )


def validate_events_topic(config: Config, settings: dict[str, ConfigEntry]) -> None:
    """Raise `ConfigError` if the events topic's `settings` let Kafka delete records that the mode needs."""
    policy = str(settings["cleanup.policy"].value)
    if config.mode_traits.has_expiry:
        _validate_window_topic(config, settings)
    elif "compact" in policy and not config.mode_traits.requires_ids:
        raise ConfigError(
            f"the events topic {config.topics.events} is compacted (cleanup.policy={policy}), which drops "
            "insertions whose deletions remain. Set cleanup.policy=delete before anything is compacted, "
            'write the events to a new topic, or set mode = "table" if it holds the latest point of each id'
        )
    elif "compact" in policy and config.records.id_from == "field":
        raise ConfigError(
            f'the events topic {config.topics.events} is compacted by key, but with id_from = "field" the keys '
            "need not be the ids, so points could be lost. Key the records by id and remove id_from, or write "
            "them to a topic with cleanup.policy=delete"
        )


def _validate_window_topic(config: Config, settings: dict[str, ConfigEntry]) -> None:
    window_ms = round(1000 * config.window_seconds)
    if "compact" in str(settings["cleanup.policy"].value):
        name, required_value = "cleanup.policy", "delete"
    elif 0 <= int(settings["retention.ms"].value or -1) < window_ms:
        name, required_value = "retention.ms", str(2 * window_ms)
    elif int(settings["retention.bytes"].value or -1) >= 0 and not config.accept_missing_history:
        name, required_value = "retention.bytes", "-1"
    else:
        return
    raise ConfigError(
        f"the events topic {config.topics.events} has {name}={settings[name].value}, so records could be "
        f"deleted before they expire. For a window of {config.window}, set {name}={required_value} on it"
    )


def _validate_state_topic(config: Config, settings: dict[str, ConfigEntry]) -> None:
    if mismatched := [name for name, value in INFINITE_RETENTION.items() if settings[name].value != value]:
        actual = ", ".join(f"{name}={settings[name].value}" for name in mismatched)
        required = ", ".join(f"{name}={INFINITE_RETENTION[name]}" for name in mismatched)
        raise ConfigError(
            f"{config.topics.state} has {actual}, so Kafka could drop checkpoints. "
            f"Set {required}; the workers trim that topic themselves"
        )


def fetch_stream_identity(config: Config, admin: AdminClient, cluster: ClusterMetadata) -> StreamIdentity:
    """Return the cluster id, events topic id and settings that the stream's checkpoints must match."""
    description = describe_topic(admin, config.topics.events, REQUEST_TIMEOUT_SECONDS, UNKNOWN_TOPIC_CODES)
    return StreamIdentity(
        config.compute_fingerprint(),
        config.shards,
        cluster.cluster_id or "",
        str(description.topic_id),
        config.window_seconds,
    )


def fetch_topic_id(admin: AdminClient, topic: str, timeout: float = REQUEST_TIMEOUT_SECONDS) -> str | None:
    """Return the id that distinguishes `topic` from earlier topics of that name, or None if it does not exist."""
    try:
        return str(describe_topic(admin, topic, timeout).topic_id)
    except KafkaException as error:
        if get_error_code(error) in UNKNOWN_TOPIC_CODES:
            return None
        raise


def fetch_topic_settings(
    admin: AdminClient, topic: str, timeout: float = REQUEST_TIMEOUT_SECONDS
) -> dict[str, ConfigEntry]:
    """Return the settings of `topic` by name, retrying for `timeout` seconds."""

    def describe_configs(attempt_timeout: float) -> dict[str, ConfigEntry]:
        resource = ConfigResource(ResourceType.TOPIC, topic)
        return admin.describe_configs([resource], request_timeout=attempt_timeout)[resource].result()

    return retry_request(admin, topic, describe_configs, timeout, UNKNOWN_TOPIC_CODES)


def get_partition_count(cluster: ClusterMetadata, topic: str) -> int:
    """Return the number of partitions of `topic`. Raises `UserError` if it does not exist."""
    if topic not in cluster.topics:
        raise UserError(f"the topic {topic} does not exist; start `streamproc worker`, which creates it")
    return len(cluster.topics[topic].partitions)


def connect_to_cluster(config: Config) -> tuple[AdminClient, ClusterMetadata]:
    """Return an admin client and the cluster's metadata.

    Raises:
        ConfigError: Authentication, TLS or name resolution failed.
        KafkaUnavailableError: No broker responded. The brokers may be starting.
    """
    errors: list[KafkaError] = []
    admin = connection.create_admin_client(config, errors.append)
    try:
        return admin, admin.list_topics(timeout=REQUEST_TIMEOUT_SECONDS)
    except KafkaException as error:
        admin.poll(0)
        causes = [each for each in errors if each.code() != KafkaError._ALL_BROKERS_DOWN]
        security_errors = [
            each for each in causes if each.code() in (KafkaError._AUTHENTICATION, KafkaError._SSL)
        ]
        is_unresolved = {each.code() for each in causes} == {KafkaError._RESOLVE}
        raise (ConfigError if security_errors or is_unresolved else KafkaUnavailableError)(
            f"cannot reach Kafka at {config.kafka['bootstrap.servers']}: "
            f"{(security_errors or causes)[0].str() if causes else connection.describe_error(error)}. "
            'Start the broker, or correct "bootstrap.servers" and the other settings under [kafka]'
        ) from None


def wait_for_leaders(admin: AdminClient, topics: Collection[str]) -> ClusterMetadata:
    """Return the metadata once every partition of `topics` has a leader, which lags behind a topic's creation.

    Raises:
        KafkaUnavailableError: A partition still has no leader after `REQUEST_TIMEOUT_SECONDS`.
    """
    leaderless_topics: list[str] = []

    def fetch_complete_metadata() -> ClusterMetadata | None:
        cluster = admin.list_topics(timeout=REQUEST_TIMEOUT_SECONDS)
        leaderless_topics[:] = [name for name in topics if not _has_leaders(cluster, name)]
        return None if leaderless_topics else cluster

    if cluster := poll_until(fetch_complete_metadata, REQUEST_TIMEOUT_SECONDS):
        return cluster
    raise KafkaUnavailableError(
        f"the topic {leaderless_topics[0]} has a partition with no leader; check the brokers"
    )


def _has_leaders(cluster: ClusterMetadata, topic: str) -> bool:
    partitions = cluster.topics[topic].partitions if topic in cluster.topics else {}
    return bool(partitions) and all(each.leader >= 0 for each in partitions.values())
