"""Replication and failover, with mock clients. `python -m benchmarks.chaos --brokers 3` uses a real cluster."""

from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import pytest
from confluent_kafka import KafkaError, KafkaException

from streamproc.config import make_config
from streamproc.errors import ConfigError, KafkaUnavailableError, UserError
from streamproc.kafka import connection, topics
from streamproc.kafka.retry import retry_request
from streamproc.kafka.topic_creation import choose_replication

TWO_IN_SYNC = {"min.insync.replicas": "2"}
BROKER_SETTINGS = ("default.replication.factor", "min.insync.replicas", "offsets.topic.replication.factor")


def create_admin_mock(broker_count, defaults):
    """`defaults` has the values of BROKER_SETTINGS, or is None if the user may not read them."""
    admin = MagicMock()
    admin.list_topics.return_value = SimpleNamespace(brokers=dict.fromkeys(range(broker_count)))
    result = admin.describe_configs.return_value.__getitem__.return_value.result
    if defaults is None:
        result.side_effect = KafkaException(KafkaError(KafkaError.CLUSTER_AUTHORIZATION_FAILED))
    else:
        result.return_value = {
            name: Mock(value=str(n)) for name, n in zip(BROKER_SETTINGS, defaults, strict=True)
        }
    return admin


@pytest.mark.parametrize(
    ("broker_count", "defaults", "expected"),
    [
        (1, (1, 1, 1), (-1, {})),
        (1, (1, 1, 3), (3, TWO_IN_SYNC)),  # two brokers have not started yet
        (2, (1, 1, 3), (3, TWO_IN_SYNC)),
        (2, (1, 1, 2), (2, {})),
        (5, (1, 1, 1), (3, TWO_IN_SYNC)),
        (3, (3, 1, 3), (-1, TWO_IN_SYNC)),
        (6, (5, 3, 5), (-1, {})),
        (3, None, (3, TWO_IN_SYNC)),
        (1, None, (-1, {})),
    ],
)
def test_replication_follows_intended_cluster_size(broker_count, defaults, expected):
    admin = create_admin_mock(broker_count, defaults)
    assert choose_replication(admin, admin.list_topics(), "group") == expected


def test_cluster_with_hidden_settings_needs_a_group_coordinator(monkeypatch):
    monkeypatch.setattr("streamproc.kafka.topic_creation.FAILOVER_SECONDS", 0)
    admin = create_admin_mock(1, None)
    result = admin.list_consumer_group_offsets.return_value.__getitem__.return_value.result
    result.side_effect = KafkaException(KafkaError(KafkaError._TIMED_OUT))
    with pytest.raises(KafkaUnavailableError, match="start all of its brokers"):
        choose_replication(admin, admin.list_topics(), "group")


@pytest.mark.parametrize(
    ("causes", "expected_type"),
    [
        ([], KafkaUnavailableError),
        ([KafkaError._TRANSPORT], KafkaUnavailableError),
        ([KafkaError._RESOLVE, KafkaError._TRANSPORT], KafkaUnavailableError),
        ([KafkaError._RESOLVE, KafkaError._ALL_BROKERS_DOWN], ConfigError),
        ([KafkaError._TRANSPORT, KafkaError._AUTHENTICATION], ConfigError),
    ],
)
def test_only_transport_errors_are_transient(causes, expected_type, monkeypatch):
    def create_admin(_config, on_error):
        for code in causes:
            on_error(KafkaError(code))
        return Mock(list_topics=Mock(side_effect=KafkaException(KafkaError(KafkaError._TRANSPORT))))

    monkeypatch.setattr(connection, "create_admin_client", create_admin)
    with pytest.raises(UserError, match="cannot reach Kafka") as raised:
        topics.connect_to_cluster(make_config({"name": "s", "points": {"dim": 2}}))
    assert raised.type is expected_type


def test_request_is_retried_after_metadata_refresh():
    client = Mock()

    def send_request(_seconds):
        if not client.list_topics.called:
            raise KafkaException(KafkaError(KafkaError._TIMED_OUT))
        return "answer"

    assert retry_request(client, "topic", send_request, 600) == "answer"
    denied = Mock(side_effect=KafkaException(KafkaError(KafkaError.TOPIC_AUTHORIZATION_FAILED)))
    with pytest.raises(KafkaException):
        retry_request(client, "topic", denied, 600)
    assert denied.call_count == 1
