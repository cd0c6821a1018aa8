"""What a table's changelog costs, and how fast it restores: python -m benchmarks.changelog

A real worker drains one JSON record for each id, first as a plain table and then with expiry and the changelog.
The events are then deleted, and the shard is opened with an empty data_dir. That time includes fencing, the
download, building the index and the sketch, and the first commit. It excludes the start of a process.
"""

import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import click
import msgspec
import numpy as np
from confluent_kafka import TopicPartition
from msgspec.structs import replace

from benchmarks.chaos.cluster import TIMEOUT_SECONDS, wait_until
from benchmarks.kafka.stream import DrainResult, Record, Stream
from benchmarks.worker_process import run_worker
from streamproc.config import Config, load_config
from streamproc.kafka.connection import create_admin_client
from streamproc.kafka.topics import prepare_topics
from streamproc.pipeline.persistence.topic_store import TopicStore
from streamproc.pipeline.shard_factory import ShardFactory
from tests.worker.broker import Broker, find_free_ports

BATCH_RECORDS = 50_000
QUICK_IDS = 100_000


def generate_records(id_count: int, dim: int) -> Iterator[Record]:
    rng = np.random.default_rng(0)
    for start in range(0, id_count, BATCH_RECORDS):
        points = rng.normal(0, 10, (min(BATCH_RECORDS, id_count - start), dim)).round(5).tolist()
        for number, point in enumerate(points, start):
            yield b"order-%d" % number, msgspec.json.encode({"point": point})


def measure_ingestion(
    broker: Broker, directory: Path, settings: str, id_count: int, dim: int
) -> tuple[DrainResult, Config]:
    """Run a stream that is named after `directory` until it has applied `id_count` ids, and stop it."""
    (port,), name = find_free_ports(1), directory.name
    directory.mkdir()
    settings = (
        f'name = "{name}"\nmode = "table"\n{settings}\n[points]\ndim = {dim}\n'
        f'[kafka]\n"bootstrap.servers" = "{broker.address}"\n[web]\nport = {port}\n'
    )
    with run_worker(directory, settings) as worker:
        wait_until("the worker's shard", lambda: "Reading shard" in (directory / "worker.log").read_text())
        result = Stream(broker.address, name, [port]).measure_drain(generate_records(id_count, dim))
        worker.terminate()
        worker.wait(TIMEOUT_SECONDS)
    return result, load_config(directory / "streamproc.toml")


def measure_restore_seconds(config: Config, data_directory: Path, id_count: int) -> float:
    config, store = replace(config, data_dir=str(data_directory)), TopicStore(config)
    factory, started_at = ShardFactory(config, prepare_topics(config), store), time.perf_counter()
    assigned, reader = factory.acquire_shard(0)
    with closing(factory), closing(reader):
        assigned.shard.commit()
        assert assigned.shard.sketch.count == id_count
        return time.perf_counter() - started_at


def delete_events(config: Config) -> None:
    """Delete every event that the last checkpoint covers."""
    checkpoint = TopicStore(config).load(0)
    request = [TopicPartition(config.topics.events, 0, checkpoint.header.offsets[0])]
    admin = create_admin_client(config)
    for future in admin.delete_records(request).values():
        future.result()


@click.command(context_settings={"show_default": True})
@click.option("--ids", "id_count", default=10_000_000, type=click.IntRange(1))
@click.option("--dim", default=2, type=click.IntRange(1))
@click.option("--quick", is_flag=True, help=f"Use {QUICK_IDS:,} ids, only to see that everything runs.")
def main(id_count: int, dim: int, quick: bool) -> None:
    """Measure on a broker of its own, which needs Java."""
    id_count = QUICK_IDS if quick else id_count
    with tempfile.TemporaryDirectory(prefix="changelog-") as name:
        broker = Broker(directory := Path(name))
        try:
            broker.start()
            plain, _ = measure_ingestion(broker, directory / "plain", "changelog = false", id_count, dim)
            settings = 'changelog = true\nwindow = "1h"'
            logged, config = measure_ingestion(broker, directory / "logged", settings, id_count, dim)
            delete_events(config)
            # The first restore also loads the kernels into this process.
            _, seconds = (measure_restore_seconds(config, directory / each, id_count) for each in "ab")
        finally:
            broker.stop()
    print(
        f"{id_count:,} text ids, d = {dim}\n\n| phase | ids/s | relative to the plain table |\n|---|---|---|"
    )
    for phase, rate in (
        ("ingestion, plain table", plain.rate),
        ("ingestion, with expiry and the changelog", logged.rate),
        (f"restore from the changelog, in {seconds:.1f} s", id_count / seconds),
    ):
        print(f"| {phase} | {rate:,.0f} | {rate / plain.rate:.2f} |")


if __name__ == "__main__":
    main()
