"""Real workers that drain a full topic, timed by their own metrics."""

import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.chaos.cluster import StalledError, wait_until
from tests.conftest import find_free_ports

TIMEOUT_SECONDS = 300.0  # seconds; the first worker on a machine compiles the kernels
SAMPLE_SECONDS = 0.1

Record = tuple[bytes | None, bytes]


class DrainResult(NamedTuple):
    rate: float  # records a second
    cpu: float  # the workers' processor seconds for each record
    memory: float  # the most bytes that one worker held
    rejected: int


class _Sample(NamedTuple):
    time: float
    records: float
    rejected: float
    cpu: float
    memory: float


class Stream:
    def __init__(self, broker: str, name: str, ports: list[int]) -> None:
        self.topic = f"{name}.events"
        self._ports = ports
        self._producer = Producer(
            {
                "bootstrap.servers": broker,
                "transactional.id": name,
                "transaction.timeout.ms": int(2000 * TIMEOUT_SECONDS),
                "linger.ms": 50,
                "log_level": 0,
            }
        )
        self._producer.init_transactions()

    def measure_drain(self, records: Iterable[Record]) -> DrainResult:
        """The records are written in a transaction, so the workers see all of them at once, when they are ready."""
        count = self._produce_records(records)
        wait_until("every worker to hold a shard", self._are_workers_ready, TIMEOUT_SECONDS)
        samples = [before := self._sample_metrics()]
        self._producer.commit_transaction()
        while samples[-1].records < before.records + count:
            if time.perf_counter() > before.time + TIMEOUT_SECONDS:
                raise StalledError(f"the workers did not drain {self.topic}")
            time.sleep(SAMPLE_SECONDS)
            samples.append(self._sample_metrics())
        # From the first batch applied to the last sample before the end, if there are two such samples.
        busy = [each for each in samples[:-1] if each.records > before.records]
        first, last = (
            (busy[0], busy[-1]) if busy and busy[-1].records > busy[0].records else (before, samples[-1])
        )
        done = last.records - first.records
        return DrainResult(
            done / (last.time - first.time),
            (last.cpu - first.cpu) / done,
            max(each.memory for each in samples),
            int(samples[-1].rejected - before.rejected),
        )

    def _produce_records(self, records: Iterable[Record]) -> int:
        producer, count = self._producer, 0
        producer.begin_transaction()
        for key, value in records:
            while True:
                try:
                    producer.produce(self.topic, value, key)
                    break
                except BufferError:
                    producer.poll(0.005)
            count += 1
        producer.flush()
        return count

    def _are_workers_ready(self) -> bool:
        try:
            found = list(map(_fetch_metrics, self._ports))
        except OSError:
            return False
        return all(each["streamproc_ready"] and each["streamproc_shards"] == 1 for each in found)

    def _sample_metrics(self) -> _Sample:
        found = list(map(_fetch_metrics, self._ports))
        names = ("streamproc_records_total", "streamproc_rejected_records_total", "process_cpu_seconds_total")
        records, rejected, cpu = (sum(each[name] for each in found) for name in names)
        memory = max(each["process_resident_memory_bytes"] for each in found)
        return _Sample(time.perf_counter(), records, rejected, cpu, memory)


def _fetch_metrics(port: int) -> dict[str, float]:
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=TIMEOUT_SECONDS) as response:
        families = text_string_to_metric_families(response.read().decode())
    return {sample.name: sample.value for family in families for sample in family.samples}


@contextmanager
def open_stream(
    broker: str,
    directory: Path,
    name: str,
    dim: int,
    *,
    mode: str = "events",
    workers: int = 1,
    is_nested: bool = False,
) -> Iterator[Stream]:
    """A new stream with default settings, and a shard and a partition for each worker."""
    admin = AdminClient({"bootstrap.servers": broker})
    topic_config = {"cleanup.policy": "compact"} if mode == "table" else {"retention.ms": "-1"}
    for future in admin.create_topics([NewTopic(f"{name}.events", workers, config=topic_config)]).values():
        future.result()
    points = f"columns = {[f'pickup.x{index}' for index in range(dim)]}" if is_nested else f"dim = {dim}"
    ports, processes = find_free_ports(workers), []
    try:
        for port in ports:
            worker_directory = directory / f"{name}-{port}"
            worker_directory.mkdir()
            (worker_directory / "streamproc.toml").write_text(
                f'name = "{name}"\nmode = "{mode}"\nshards = {workers}\n'
                f'[points]\n{points}\ndtype = "float32"\n'
                f'[kafka]\n"bootstrap.servers" = "{broker}"\n[web]\nport = {port}\n[log]\nlevel = "warning"\n'
            )
            processes.append(
                subprocess.Popen([sys.executable, "-m", "streamproc", "worker"], cwd=worker_directory)
            )
        yield Stream(broker, name, ports)
    finally:
        for process in processes:
            process.kill()
            process.wait()
