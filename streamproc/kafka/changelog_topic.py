"""Decides whether a stream's indexes need a changelog, and prepares its topic."""

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

from streamproc.config import Config
from streamproc.errors import ConfigError, KafkaUnavailableError, UserError
from streamproc.kafka.connection import REQUEST_TIMEOUT_SECONDS
from streamproc.kafka.history import fetch_first_offsets
from streamproc.kafka.retry import is_fatal_error
from streamproc.kafka.topic_creation import CHANGELOG_RETENTION, create_missing_topics, plan_changelog_topic
from streamproc.kafka.topics import fetch_topic_settings, get_partition_count, wait_for_leaders

OPT_OUT_ADVICE = "To run without a changelog, so that data_dir holds the only copy, set changelog = false"


def depends_on_replaced_records(config: Config) -> bool:
    """Return whether an id's point can depend on a record that compaction removes."""
    records = config.records
    return records.has_rules or records.format == "debezium" or config.mode_traits.uses_event_time


def can_lose_history(config: Config, admin: AdminClient, timeout: float) -> bool:
    """Return whether the events topic has deleted, or may delete, records that a replay would need.

    Raises:
        KafkaException: A request failed for `timeout` seconds.
    """
    if config.accept_missing_history:
        return True
    settings = fetch_topic_settings(admin, config.topics.events, timeout)
    policy = str(settings["cleanup.policy"].value)
    has_limit = any(int(settings[name].value or -1) >= 0 for name in ("retention.ms", "retention.bytes"))
    return (
        ("delete" in policy and has_limit)
        or ("compact" in policy and depends_on_replaced_records(config))
        or any(fetch_first_offsets(admin, config.topics.events, timeout).values())
    )


def has_changelog_topic(config: Config, admin: AdminClient) -> bool:
    """Return whether the changelog topic exists and `config` allows its use."""
    # A request for the topic by name would fail for a user whose ACLs do not cover it.
    return (
        config.mode_traits.requires_ids
        and config.changelog is not False
        and config.topics.changelog in admin.list_topics(timeout=REQUEST_TIMEOUT_SECONDS).topics
    )


def needs_changelog(config: Config, admin: AdminClient) -> bool:
    """Return whether a shard with an index must write a changelog. By default an existing one is continued."""
    if config.changelog is not None:
        return config.changelog
    return has_changelog_topic(config, admin) or can_lose_history(config, admin, REQUEST_TIMEOUT_SECONDS)


def prepare_changelog_topic(config: Config, admin: AdminClient) -> None:
    """Create the changelog topic if it is missing, and validate it.

    Raises:
        UserError: The topic cannot be created, or its partition count or settings are unsuitable.
        KafkaException, KafkaUnavailableError: Kafka did not serve a request.
    """
    topic = config.topics.changelog
    cluster = admin.list_topics(timeout=REQUEST_TIMEOUT_SECONDS)
    try:
        create_missing_topics(admin, cluster, {topic: plan_changelog_topic(config)}, config.worker_group_id)
        partition_count = get_partition_count(wait_for_leaders(admin, [topic]), topic)
        settings = fetch_topic_settings(admin, topic)
    except KafkaUnavailableError:
        raise
    except UserError as error:
        raise UserError(f"{error}. {OPT_OUT_ADVICE}") from None
    except KafkaException as error:
        if is_fatal_error(error):
            raise UserError(f"allow this user DescribeConfigs on {topic}. {OPT_OUT_ADVICE}") from None
        raise
    if partition_count < config.shards:
        raise ConfigError(
            f"{topic} has {partition_count} partitions, but shards is {config.shards}; "
            "give it one partition for each shard"
        )
    actual = {name: str(settings[name].value) for name in CHANGELOG_RETENTION}
    # Kafka allows the workers to trim a topic only if its policy includes "delete".
    if "delete" not in actual.pop("cleanup.policy") or set(actual.values()) != {"-1"}:
        required = ", ".join(f"{name}={value}" for name, value in CHANGELOG_RETENTION.items())
        raise ConfigError(
            f"the settings of {topic} would lose live points or keep deleted ones. "
            f"Set {required}; the workers trim that topic themselves"
        )
