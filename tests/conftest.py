"""The `broker` fixture: one real Apache Kafka for the whole test run."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from tests.worker.broker import Broker, find_free_ports

__all__ = ["find_free_ports"]

# Inherited by subprocesses, which share the cores. Idle BLAS threads would busy-wait.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def is_docker_running():
    try:
        return subprocess.run(["docker", "info"], capture_output=True, timeout=20).returncode == 0
    except OSError, subprocess.TimeoutExpired:
        return False


@contextmanager
def run_container_kafka():
    from testcontainers.community.kafka import KafkaContainer

    with KafkaContainer().with_kraft() as container:
        yield container.get_bootstrap_server()


@contextmanager
def run_local_kafka(directory, ports=None, properties=()):
    # By default, the cleaner looks for topics to compact only every 15 s.
    node = Broker(directory, "log.cleaner.backoff.ms=500", *properties, ports=ports)
    try:
        node.start()
        yield node.address
    finally:
        node.stop()
        shutil.rmtree(node.data, ignore_errors=True)


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    """The "host:port" of a broker that all tests share, so each must use topic names of its own."""
    if address := os.environ.get("STREAMPROC_TEST_KAFKA"):
        yield address
    elif is_docker_running():
        with run_container_kafka() as address:
            yield address
    elif shutil.which("java") and shutil.which("mvn"):
        with run_local_kafka(tmp_path_factory.mktemp("kafka")) as address:
            yield address
    else:
        reason = "no Kafka: set STREAMPROC_TEST_KAFKA to host:port, start Docker, or install Java and Maven"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
