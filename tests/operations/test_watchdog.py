from concurrent.futures import Future
from types import SimpleNamespace

import pytest
from confluent_kafka import OFFSET_INVALID

from streamproc.config import make_config
from streamproc.kafka.scan import KafkaProbe
from streamproc.monitoring.monitor import CHECK_INTERVAL_SECONDS, Monitor, Watchdog


class WatchdogFixture:
    """A worker that holds shard 0 and is 100 records behind, under a watchdog with a limit of a minute."""

    def __init__(self):
        self.now, self.end_offsets = 0.0, {0: 100}
        self.monitor = Monitor()
        self.monitor.record_heartbeat()
        self.monitor.record_assignment(0, {0: 0})
        self.watchdog = Watchdog(self.monitor, lambda _partitions: self.end_offsets, 60, lambda: self.now)

    def advance_clock(self, seconds, step=CHECK_INTERVAL_SECONDS):
        for _ in range(int(seconds / step)):
            self.now += step
            self.watchdog.check_progress()
        return self.watchdog.describe_stall()


@pytest.fixture
def worker():
    return WatchdogFixture()


def test_lag_without_progress_is_a_stall_until_a_record_is_applied(worker):
    assert worker.advance_clock(50) is None
    assert "shard 0" in worker.advance_clock(20)
    assert "shard 0" in worker.watchdog.describe_unreadiness()
    worker.monitor.record_offsets(0, {0: 1})
    assert worker.advance_clock(50) is None


def test_idle_shard_and_standby_are_healthy(worker):
    worker.monitor.record_offsets(0, {0: 100})
    assert worker.advance_clock(600) is None
    worker.monitor.record_revocation(0)
    assert worker.advance_clock(600) is None
    assert worker.watchdog.describe_unreadiness() is None


def test_unreachable_broker_is_not_a_stall(worker, monkeypatch):
    worker.advance_clock(50)
    worker.end_offsets = None
    assert worker.advance_clock(600) is None
    monkeypatch.setattr("streamproc.monitoring.monitor.BROKER_TIMEOUT_SECONDS", -1)
    assert worker.watchdog.describe_unreadiness() == "Kafka does not answer"
    worker.end_offsets = {0: 100}
    assert worker.advance_clock(50) is None


def test_restoring_another_shard_is_not_a_stall(worker):
    worker.monitor.record_restore_start(1)
    assert worker.advance_clock(600) is None
    assert worker.watchdog.describe_unreadiness() == "restoring shard 1"


def test_suspended_process_is_not_a_stall(worker):
    worker.advance_clock(10)
    assert worker.advance_clock(3600, step=3600) is None


def test_probe_ignores_invalid_offsets(monkeypatch):
    """This is what the client returns while a broker's process is suspended."""
    (end := Future()).set_result(SimpleNamespace(offset=OFFSET_INVALID))
    admin = SimpleNamespace(
        poll=lambda _: 0,
        list_topics=lambda *_: None,
        list_offsets=lambda partitions, **_: dict.fromkeys(partitions, end),
    )
    monkeypatch.setattr("streamproc.kafka.connection.create_admin_client", lambda *_, **__: admin)
    assert KafkaProbe(make_config({"name": "a", "points": {"dim": 2}}))([0, 1]) is None
