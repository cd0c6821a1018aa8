"""The processes under test: brokers that can restart, and workers that come and go."""

import itertools
import queue
import random
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient
from kafka import KafkaAdminClient
from kafka.errors import KafkaError

from benchmarks.chaos.process import WorkerProcess
from streamproc.config import load_config
from tests.worker.broker import Broker, build_client_settings, create_quorum

WORKERS, SHARDS, PARTITIONS = 3, 4, 8
SESSION_SECONDS = 3
TIMEOUT_SECONDS = 240.0  # for any step, on a machine that several runs share


class StalledError(Exception):
    """An expected condition did not become true before its timeout."""


def wait_until[T](description: str, condition: Callable[[], T | None], seconds: float = TIMEOUT_SECONDS) -> T:
    """Return the first true value of `condition`. Kafka errors count as false, since the broker may be down."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(KafkaException, KafkaError):
            if found := condition():
                return found
        time.sleep(0.2)
    raise StalledError(f"waited {seconds:g} s for {description}")


@dataclass(eq=False)
class Worker:
    name: str
    directory: Path
    data_directory: Path  # its data_dir, which a later worker inherits
    process: WorkerProcess
    claimed: bool = False  # by a fault; no other fault touches it meanwhile

    def read_last_log_line(self) -> str:
        return "".join((self.directory / "worker.log").read_text().splitlines()[-1:])


class Cluster:
    def __init__(self, directory: Path, settings: str, brokers: int) -> None:
        self.brokers: dict[int, Broker] = create_quorum(directory, brokers, "log.cleaner.backoff.ms=1000")
        self.address = ",".join(broker.address for broker in self.brokers.values())
        self.admin = AdminClient(self.get_client_settings())
        self.problems: list[str] = []
        self.workers: list[Worker] = []
        self._directory, self._settings = directory, settings
        self._numbers = itertools.count(1)
        self._free_data_directories: queue.SimpleQueue[Path] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self.broker_lock = threading.Lock()  # held while a broker is stopped
        self.config = load_config(self._write_config(directory, directory / "data"))

    def get_client_settings(self, **settings: Any) -> dict[str, Any]:
        return build_client_settings(self.address, **settings)

    def start_brokers(self) -> None:
        with ThreadPoolExecutor(len(self.brokers)) as threads:
            list(threads.map(Broker.start, self.brokers.values()))

    def restart_broker(
        self, node: int, signal_number: int, during_outage: Callable[[], object] = lambda: None
    ) -> None:
        """Returns once the broker has caught up, so that another can be stopped. The caller holds `broker_lock`."""
        self.brokers[node].stop(signal_number)
        try:
            during_outage()
        finally:
            self.brokers[node].start()

        def are_replicas_in_sync() -> bool:
            topics = self.admin.list_topics(timeout=2).topics.values()
            return all(len(p.isrs) == len(p.replicas) for each in topics for p in each.partitions.values())

        wait_until("every replica to catch up", are_replicas_in_sync)

    def _write_config(self, directory: Path, data_directory: Path) -> Path:
        path = directory / "streamproc.toml"
        path.write_text(
            f'name = "chaos"\nshards = {SHARDS}\ncheckpoint_every = "1s"\n'
            f"data_dir = '{data_directory}'\n{self._settings}\n"
            f'[kafka]\n"bootstrap.servers" = "{self.address}"\n"client.id" = "{directory.name}"\n'
            f'"session.timeout.ms" = {SESSION_SECONDS * 1000}\n"heartbeat.interval.ms" = 500\n'
            '"reconnect.backoff.max.ms" = 1000\n'
            '[clustering]\nk = 4\nevery = "1s"\n[web]\nport = 0\n'
        )
        return path

    def add_worker(self) -> Worker:
        """Start a worker, reusing the data directory of a stopped worker if there is one."""
        directory = self._directory / f"worker-{next(self._numbers)}"
        directory.mkdir()
        data_directory = directory / "data"
        with suppress(queue.Empty):
            data_directory = self._free_data_directories.get_nowait()
        self._write_config(directory, data_directory)
        self.workers.append(
            worker := Worker(directory.name, directory, data_directory, WorkerProcess(directory))
        )
        return worker

    def get_members(self) -> dict[Worker, set[int]]:
        """The workers in the group, each with its shards."""
        group = f"{self.config.name}.workers"
        # librdkafka fails an assertion if the broker stops during this request.
        settings = {
            "bootstrap_servers": self.address.split(","),
            "bootstrap_timeout_ms": 1000,
            "request_timeout_ms": 5000,
        }
        with closing(KafkaAdminClient(**settings)) as admin:
            described = admin.describe_groups([group])[group]
        if described["error"]:
            raise KafkaError(described["error"])
        shards: dict[str, set[int]] = {}
        for member in described["members"]:
            topics = (member["member_assignment"] or {}).get("assigned_partitions", [])
            shards[member["client_id"]] = {shard for topic in topics for shard in topic["partitions"]}
        return {worker: shards[worker.name] for worker in list(self.workers) if worker.name in shards}

    def wait_for_members(self) -> None:
        def have_all_joined() -> bool:
            self.replace_exited_workers()
            return len(self.get_members()) == WORKERS

        wait_until("every worker to join", have_all_joined)

    def claim_worker(self, rng: random.Random, shard: int | None = None) -> tuple[Worker, set[int]]:
        """A worker that owns shards (or that shard) and is free of other faults, with its shards."""

        def claim_free_worker() -> tuple[Worker, set[int]] | None:
            self.replace_exited_workers()
            owners = [each for each in self.get_members().items() if each[1] and shard in (None, *each[1])]
            with self._lock:
                if not (free := [each for each in owners if not each[0].claimed]):
                    return None
                worker, shards = rng.choice(free)
                worker.claimed = True
                return worker, shards

        return wait_until(
            "a worker that owns " + ("a shard" if shard is None else f"shard {shard}"), claim_free_worker
        )

    def stop_worker(
        self, worker: Worker, signal_number: int, damage_data: Callable[[Path], None] | None = None
    ) -> None:
        """Signal a claimed worker, check its exit status, then call `damage_data` on its data directory."""
        if worker.process.get_exit_status() is not None:
            self._record_bad_exit(worker, "unexpectedly")
        else:
            worker.process.send_signal(signal_number)
            wait_until(f"{worker.name} to end", lambda: worker.process.get_exit_status() is not None)
            if worker.process.get_exit_status() != (0 if signal_number == signal.SIGTERM else -signal_number):
                self._record_bad_exit(worker, f"on {signal.Signals(signal_number).name}")
        self.workers.remove(worker)
        if damage_data is not None:
            damage_data(worker.data_directory)
        self._free_data_directories.put(worker.data_directory)

    def stop_all_workers(self, damage_data: Callable[[Path], None] | None = None) -> None:
        """Send SIGTERM to all workers at once, and wait for them. See `stop_worker`."""
        self.wait_for_members()  # a worker that is still starting has no handler for SIGTERM
        with ThreadPoolExecutor(WORKERS) as threads:
            list(
                threads.map(
                    lambda each: self.stop_worker(each, signal.SIGTERM, damage_data), list(self.workers)
                )
            )

    def count_log_matches(self, text: str) -> int:
        """Count the occurrences of `text` in the logs of all current and former workers."""
        return sum(path.read_text().count(text) for path in self._directory.glob("worker-*/worker.log"))

    def replace_exited_workers(self) -> None:
        """Record each unexpected exit as a failure and start a replacement, so that the run continues."""
        with self._lock:
            for worker in list(self.workers):
                if not worker.claimed and worker.process.get_exit_status() is not None:
                    self._record_bad_exit(worker, "unexpectedly")
                    self.workers.remove(worker)
                    self.add_worker()

    def _record_bad_exit(self, worker: Worker, reason: str) -> None:
        status = worker.process.get_exit_status()
        self.problems.append(
            f"{worker.name} exited {reason} with status {status}: {worker.read_last_log_line()}"
        )

    def close(self) -> None:
        for worker in self.workers:
            worker.process.send_signal(signal.SIGKILL)
        for broker in self.brokers.values():
            broker.stop()
